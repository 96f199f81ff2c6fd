"""Checks on the arguments that the training functions and the callbacks share."""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral

from torch import nn

from ..shapes.errors import unknown_name


def require_count(name: str, value: object, *, least: int = 1) -> None:
    """Refuse anything but an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise unknown_name(name, value, choices)


def require_module(model: object) -> None:
    """Refuse a model that is not an `nn.Module`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model to be an nn.Module, got {type(model).__name__}")
