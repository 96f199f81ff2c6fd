"""Pure functions on tensors and on nested containers of them."""
