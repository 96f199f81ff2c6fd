"""Checks `Annotated` tensors in function signatures, alone or under typeguard."""
