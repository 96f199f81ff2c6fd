"""Finds mistakes by experiment: it changes a module's inputs, and compares the outputs.

`probe` runs the module, and `experiment` varies its inputs along one axis. `batch`, `padding` and
`sequences` hold the relations that a correct model keeps. When one fails, the module is rerun and
every torch call compared, with `recording` and `comparison`. `locating` picks the lines to cite.
"""
