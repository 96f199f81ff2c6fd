"""Finds what has been changed in a model since its layers were made."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from ..graph import Layer, Model
from .arguments import named_arguments


def first_difference(model: nn.Module, twin: nn.Module) -> str | None:
    """How `model` differs, weights aside, from the `twin` that its description gives."""
    ours, theirs = (dict(m.named_modules(remove_duplicate=False)) for m in (model, twin))
    for path in (*ours, *theirs):
        if path not in ours or path not in theirs:
            return f"{path} was {'added' if path in ours else 'removed'} by hand"
        a, b = ours[path], theirs[path]
        if type(a) is not type(b) and not (isinstance(a, Model) and isinstance(b, Model)):
            return f"{path} was made a {type(b).__name__}, and is now a {type(a).__name__}"
        # A wrapper, such as Accelerate's for mixed precision, is left behind as a hook is.
        if "forward" in vars(a) and not hasattr(a.forward, "__wrapped__"):
            return f"{path or 'the model'} has been given another forward"
        if isinstance(a, Layer) and not isinstance(a, Model):
            for option in named_arguments(a):
                now, then = (_setting(vars(layer).get(option)) for layer in (a, b))
                if now != then and option != "name" and not option.endswith("init"):
                    return f"{path}.{option} was changed from {then!r} to {now!r}"
    return None


def _setting(value: Any) -> Any:
    """An attribute in a form that compares by value, or None if it has no such form."""
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    if hasattr(value, "func"):  # an activation with options
        return _setting(value.func), value.keywords
    if inspect.isroutine(value):
        return value.__name__
    if isinstance(value, bool | int | float | str) or getattr(value, "ndim", None) == 0:
        return value if value == value else "nan"
    return None
