"""Finds how a model differs from the one that loading its description would give."""

from __future__ import annotations

import inspect
import numbers
import reprlib
import weakref
from collections.abc import Iterator
from functools import cache
from types import CodeType, MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ...graph import Layer, Model
from ...initializers.base import Initializer

_ABSENT = object()
_SCALARS = (numbers.Number, np.bool_, str, bytes)
_SEQUENCES = (list, tuple, torch.Size)


def first_difference(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """The first difference, `state_dict` aside, between `model` and its `rebuilt` copy."""
    ours, theirs = (dict(m.named_modules(remove_duplicate=False)) for m in (model, rebuilt))
    comparison = _Comparison(model, rebuilt)
    for path in (*ours, *theirs):
        if path not in ours or path not in theirs:
            return f"{path} was {'added' if path in ours else 'removed'} by hand"
    for path, a in ours.items():
        b = theirs[path]
        same_class = type_before_parametrizations(a) is type_before_parametrizations(b)
        if not same_class and not (isinstance(a, Model) and isinstance(b, Model)):
            return f"{path} was made a {type(b).__name__}, and is now a {type(a).__name__}"
        # A wrapper, such as Accelerate's for mixed precision, is dropped like a hook.
        if "forward" in vars(a) and not hasattr(a.forward, "__wrapped__"):
            return f"{path or 'the model'} has been given another forward"
        for name, now, then in _attributes(a, b):
            if not comparison.same(now, then):
                where = f"{path}.{name}".lstrip(".")
                return f"{where} was changed: it is {_shown(now)}, and would load as {_shown(then)}"
    return None


def unsaved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """A module's own buffers that were registered with `persistent=False`."""
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    return {name: x for name, x in buffers if name in module._non_persistent_buffers_set}


def _attributes(module: nn.Module, rebuilt: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Both values of each attribute that `forward` may read and a file does not hold."""
    ours, theirs = (
        unsaved_buffers(m) | ({} if isinstance(m, Model) else vars(m)) for m in (module, rebuilt)
    )
    package = type(module).__module__
    is_built_in = package.startswith(("ranvier.", "torch.")) or isinstance(rebuilt, Model)
    # `nn.utils.weight_norm` and `spectral_norm` compute a weight again before each call.
    ignored = {getattr(hook, "name", None) for hook in rebuilt._forward_pre_hooks.values()}
    ignored |= _bookkeeping(isinstance(module, Layer))
    for name in {**ours, **theirs}:
        default = inspect.getattr_static(type(module), name, _ABSENT)
        now, then = ours.get(name, default), theirs.get(name, default)
        is_extra = is_built_in and then is _ABSENT  # added by the user; built-in code ignores it
        is_initializer = isinstance(then, Initializer) or (is_built_in and name.endswith("init"))
        if not (name in ignored or is_extra or is_initializer):
            yield name, now, then


@cache
def _bookkeeping(is_layer: bool) -> set[str]:
    """The base classes' own attributes: hooks, modes, names, weights and children."""
    base = Layer() if is_layer else nn.Module()
    return {*vars(base), "forward", "_compiled_call_impl", "_replaced"}


class _Comparison:
    """Compares any two Python values by content."""

    def __init__(self, model: nn.Module, rebuilt: nn.Module) -> None:
        # Submodules and saved tensors count as equal if they have the same path.
        # A `state_dict` may make new tensors, so they are kept alive too.
        self._members = [*_members(model), *_members(rebuilt)]
        self._paths = {id(x): path for path, x in self._members}
        # The pairs met so far, to end cycles. They are kept alive so that no id is used again.
        self._met: dict[tuple[int, int], Any] = {}

    def same(self, a: Any, b: Any) -> bool:
        if a is b or (id(a), id(b)) in self._met:
            return True
        if id(a) in self._paths or id(b) in self._paths:
            return self._paths.get(id(a)) == self._paths.get(id(b))
        if isinstance(a, _SCALARS) and isinstance(b, _SCALARS):
            return bool(a == b or (a != a and b != b))
        self._met[id(a), id(b)] = a, b
        if type(a) in _SEQUENCES and type(b) in _SEQUENCES:
            return len(a) == len(b) and all(map(self.same, a, b))
        if type(a) is not type(b):
            return False
        if isinstance(a, Tensor):
            return _same_tensor(a, b)
        if isinstance(a, set | frozenset | CodeType):
            return bool(a == b)
        if isinstance(a, nn.Module):  # one that is not a child, so its weights are not saved
            pairs = [(now, then) for _, now, then in _attributes(a, b)]
            pairs += [(a._parameters, b._parameters), (a._buffers, b._buffers)]
            return all(self.same(*pair) for pair in [*pairs, (a._modules, b._modules)])
        return self.same(_contents(a), _contents(b))


def _members(model: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from model.named_modules()
    state = model.state_dict(keep_vars=True)
    yield from ((name, value) for name, value in state.items() if isinstance(value, Tensor))


def _contents(value: Any) -> Any:
    """The parts that make up an object, which for most are those that `copy` would copy."""
    if type(value) in (dict, MappingProxyType):
        return list(value.items())
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isclass(value) or inspect.ismodule(value):
        return value.__name__
    if isinstance(value, weakref.ref):
        return value()
    try:
        parts = value.__reduce_ex__(4)
    except Exception:  # a lock, an open file or the like, which holds no setting
        return None
    if isinstance(parts, str):
        return parts
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _same_tensor(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.is_meta) != (b.shape, b.dtype, b.is_meta):
        return False
    if a.is_meta:
        return True
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True, check_device=False)
    except AssertionError:
        return False
    return True


def _shown(value: Any) -> str:
    return "unset" if value is _ABSENT else " ".join(reprlib.repr(value).split())
