"""Finds the initializer that a name or a callable stands for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from ..shapes.errors import unknown_name
from . import catalogue
from .base import Initializer
from .custom import Custom

InitializerName = Literal[
    "full", "glorot_normal", "glorot_uniform", "he_normal", "he_uniform", "identity",
    "lecun_normal", "lecun_uniform", "normal", "ones", "orthogonal", "truncated_normal", "uniform",
    "variance_scaling", "zeros",
]  # fmt: skip
InitializerLike = InitializerName | Callable[..., Any]

BUILT_IN: dict[str, type[Initializer]] = {
    name: value
    for name, value in vars(catalogue).items()
    if isinstance(value, type) and value.__module__ == catalogue.__name__ and name[0] != "_"
}


def get(initializer: InitializerLike, /, **arguments: Any) -> Initializer:
    """Turn a name, an initializer or any callable into an `Initializer`.

    A callable is given the shape, and whichever of `dtype`, `device`, `generator` and `fans` it
    accepts. It returns a tensor or an array of that shape. If its name ends in `_`, as in
    `torch.nn.init`, or its first argument is named `tensor`, it is given a tensor to fill instead.
    One that takes no `generator` still follows it: the global generators of torch, NumPy and Python
    are seeded from it for the call, and restored afterwards.

    Args:
        initializer: For example `"he_normal"`, `he_normal`, `he_normal()` or `torch.randn`.
        **arguments: For a built-in initializer that is given by name or uncalled.

    Examples:
        >>> initializers.get("normal", std=0.02)
        normal(std=0.02)
        >>> initializers.get(nn.init.eye_)((1, 2))
        tensor([[1., 0.]])
    """
    if isinstance(initializer, str):
        if initializer in BUILT_IN:
            return BUILT_IN[initializer](**arguments)
        ours = initializer.rstrip("_").replace("xavier", "glorot").replace("kaiming", "he")
        if ours in BUILT_IN:
            raise ValueError(f"unknown initializer {initializer!r}; did you mean {ours!r}?")
        raise unknown_name("initializer", initializer, BUILT_IN)
    if isinstance(initializer, type) and issubclass(initializer, Initializer):
        return initializer(**arguments)
    if not callable(initializer):
        hint = f"; for a constant, use full({initializer})" * isinstance(initializer, int | float)
        got = type(initializer).__name__
        raise TypeError(f"expected an initializer's name or a callable, got {got}{hint}")
    if arguments:
        raise TypeError(
            f"{initializer!r} is already made, so it cannot take {', '.join(arguments)}"
        )
    return initializer if isinstance(initializer, Initializer) else Custom(initializer)
