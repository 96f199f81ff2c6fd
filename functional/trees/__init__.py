"""Nested containers of tensors."""
