"""How Ranvier fares on code that others wrote: the modeling files of `transformers`."""
