"""Derivatives of functions and modules, on `torch.func`."""
