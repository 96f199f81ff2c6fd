"""Remembers what fake tensors gave for a torch function, since a deep model repeats its calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...functional.trees.containers import deep_new
from ...functional.trees.leaves import leaves_of
from ...ops.table import is_torchs
from ...shapes.dims import data_dependent_names
from ...shapes.requirements import Requirement, collecting, note
from ...shapes.spec import Spec
from ...shapes.symbolic import Symbolic

_MOST = 1024
_PLAIN = (Symbolic, int, float, str, torch.dtype, torch.device, type(None), type(...))

_results: dict[Any, tuple[Any, list[Requirement]]] = {}


def remembered(trace: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    """`trace(function, args, kwargs)`, which is not run again for the same shapes and options."""
    is_plain = all(isinstance(leaf, _PLAIN) for leaf in leaves_of((args, kwargs)))
    if not (is_plain and is_torchs(function)) or _depends_on_values((args, kwargs)):
        return trace(function, args, kwargs)
    shapes = deep_new(
        (args, kwargs), lambda x: Spec(x.shape, x.dtype) if isinstance(x, Spec) else x
    )
    key = function, repr(shapes), torch.get_default_dtype()
    if (found := _results.get(key)) is None:
        with collecting() as needed:
            found = trace(function, args, kwargs), needed
        if len(_results) >= _MOST:
            _results.clear()
        if not _depends_on_values((found[0], [(r.left, r.right) for r in needed])):
            _results[key] = found
    for requirement in found[1]:
        note(requirement)
    return found[0]


def _depends_on_values(tree: Any) -> bool:
    leaves = leaves_of(tree)
    return bool(data_dependent_names(n for x in leaves for n in getattr(x, "shape", [x])))
