"""Tells from ATen's tags whether a function that has no entry is elementwise.

Only a dispatch mode shows which ATen operators a function runs, and torch keeps that class private.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..functional.trees.containers import deep_new

_HARMLESS = ("alias", "detach", "_to_copy", "lift_fresh", "scalar_tensor")
_known: dict[Any, bool] = {}


def is_pointwise(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether `function` is made of operators tagged `pointwise`. It is run once, on copies."""
    if function not in _known:
        try:
            with torch.no_grad():
                args, kwargs = deep_new(
                    (args, kwargs), lambda x: x.clone() if torch.is_tensor(x) else x
                )
                with _OnlyPointwise() as mode:  # type: ignore[no-untyped-call]
                    function(*args, **kwargs)
            _known[function] = mode.has_computed
        except Exception:
            _known[function] = False
    return _known[function]


class _OnlyPointwise(TorchDispatchMode):
    """Stops at any other operator before it runs, so nothing is drawn, sent or printed."""

    has_computed = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first call would import the compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.pointwise in func.tags and torch.Tag.nondeterministic_seeded not in func.tags:
            self.has_computed = True
        elif func.overloadpacket.__name__ not in _HARMLESS:
            raise NotImplementedError(func)
        return func(*args, **(kwargs or {}))
