"""Follows views, so that a write in place can become steps that change nothing."""

from __future__ import annotations

import copy
import operator
from dataclasses import dataclass
from typing import Any

import torch

from ....functional.trees.leaves import leaves_of
from ....ops.table import operation_name
from ....shapes.callsite import Site, user_site
from ....shapes.dims import product
from ..errors import KEEP_AS_LAYER, ConversionError
from ..operations import assign, updated
from .recorder import Recorder
from .trace import Call, Value, values_in

_VIEWS = """
    view view_as unflatten squeeze unsqueeze permute transpose swapaxes swapdims t movedim moveaxis
    adjoint narrow select diagonal split split_with_sizes tensor_split hsplit vsplit dsplit chunk
    unbind expand expand_as broadcast_to unfold
""".split()  # noqa: SIM905
# Whether these share memory depends on strides, or a write through them is not a plain one.
_MAY_SHARE = """
    reshape reshape_as flatten ravel contiguous to type_as float double half bfloat16 long int bool
    atleast_1d atleast_2d atleast_3d positive pos identity detach conj resolve_conj einsum
    broadcast_tensors meshgrid dropout dropout1d dropout2d dropout3d alpha_dropout
    feature_alpha_dropout
""".split()  # noqa: SIM905
_REINTERPRETING = ("real", "imag", "view_as_real", "view_as_complex", "view")


@dataclass(eq=False)
class Traced:
    """One tensor object of the traced code, whose `value` a write changes.

    Attributes:
        base: The tensor that it shares memory with, or may.
        view: The call that made it from `base`, and its position among the results, if it is
            certainly a view.
        writes: How often it has changed. `base_writes` is its base's count when they last agreed.
        unknown_after: The write after which its contents depend on whether memory is shared.
        is_updatable: It is a buffer that a model can write to.
        updated_by: The path of the module that has written to that buffer.
    """

    value: Value
    base: Traced | None = None
    view: tuple[Call, int] | None = None
    writes: int = 0
    base_writes: int = 0
    written_at: Site | None = None
    unknown_after: Site | None = None
    owner: str | None = None  # what an error calls it, if it outlives the call
    is_updatable: bool = False
    updated_by: str | None = None


class Aliases:
    """Reads and writes `Traced` tensors."""

    def __init__(self, record: Recorder) -> None:
        self._record = record
        self._buffers: dict[Traced, Value] = {}  # for each that was written to, the buffer itself
        self._unassigned: list[Traced] = []

    def read(self, x: Traced) -> Value:
        if x.updated_by is not None and x.updated_by not in self._record.modules:
            fact = f"it uses {x.owner} outside {x.updated_by}, which has just changed it"
            raise ConversionError(fact, f"return a clone of it from there, or {KEEP_AS_LAYER}")
        if x.base is not None:
            base = self.read(x.base)
            if x.base_writes != x.base.writes:
                if x.view is None:
                    x.unknown_after = x.base.written_at
                else:
                    x.value = self._view_of(base, x.view)
                x.base_writes, x.written_at = x.base.writes, x.base.written_at
                x.writes += 1
        if x.unknown_after is not None:
            raise ConversionError(
                f"a tensor is used at {user_site()} after this write in place, which may or may "
                "not have changed it: reshape, contiguous, to and dropout only sometimes copy",
                "write it out of place, as in y = y + z, or clone the tensor first",
                x.unknown_after,
            )
        return x.value

    def write(self, x: Traced, value: Value) -> None:
        root = x
        while root.base is not None:
            root = root.base
        if root.owner is not None:
            self._note_update(root, value)
        value = self._record.if_run(value, x.value)
        if x.base is not None and x.view is None:
            root.unknown_after, x.base = user_site(), None
        elif x.base is not None and x.view is not None:
            self.write(x.base, self._with_part(self.read(x.base), x.view, value))
            x.base_writes = x.base.writes if x.base else 0
        x.value, x.written_at = value, user_site()
        x.writes += 1

    def _note_update(self, x: Traced, value: Value) -> None:
        if not (x.is_updatable and self._record.members.root.training):
            when = ", in evaluation too" if x.is_updatable else ""
            hint = f"write it out of place, or if the change is meant to last, {KEEP_AS_LAYER}"
            raise ConversionError(f"it changes {x.owner} in place{when}", hint)
        if value.has_gradient:
            fact = f"it puts a tensor that has a gradient in {x.owner}"
            raise ConversionError(fact, "detach it, or update the buffer under torch.no_grad()")
        if x not in self._buffers:
            self._buffers[x] = self._record.read_from_copy(x.value)
        if x not in self._unassigned:
            x.updated_by = self._record.modules[-1]
            self._unassigned.append(x)

    def assign_buffers(self, path: str) -> list[Value]:
        """Record a write of its new value to each buffer that the module at `path` has changed."""
        changed = [x for x in self._unassigned if x.updated_by == path]
        self._unassigned = [x for x in self._unassigned if x not in changed]
        return [self._record(assign, self._buffers[x], self.read(x)) for x in changed]

    def reset_buffers(self) -> None:
        for x, buffer in self._buffers.items():
            x.value, x.updated_by = copy.copy(buffer), None
        self._buffers.clear()

    def _view_of(self, base: Value, view: tuple[Call, int]) -> Value:
        call, position = view
        return values_in(self._record(call.target, base, *call.args[1:], **call.kwargs))[position]

    def _with_part(self, base: Value, view: tuple[Call, int], part: Value) -> Any:
        """`base`, with `part` in the places that the view covers."""
        record, call = self._record, view[0]
        if call.target is operator.getitem:
            return record(updated, base, "__setitem__", call.args[1], part)
        places = record(torch.reshape, record(torch.arange, product(base.shape)), base.shape)
        flat = [record(torch.flatten, x) for x in (base, self._view_of(places, view), part)]
        return record(torch.reshape, record(torch.index_copy, flat[0], 0, *flat[1:]), base.shape)


def result_of(value: Value, given: list[Traced], *, may_share: bool = False) -> Traced:
    """The tensor for a call's result, linked to the one among `given` whose memory it shares."""
    call = value.source
    assert isinstance(call, Call)
    name, position = operation_name(call.target), call.results.index(value)
    if not given:
        return Traced(value)
    base = given[position if name in ("broadcast_tensors", "meshgrid") else 0]
    same_dtype = base.value.dtype == value.dtype
    is_view = name in _VIEWS and same_dtype and bool(call.args)
    if name == "getitem":
        index = call.args[1] if isinstance(call.args[1], tuple) else (call.args[1],)
        is_view = not any(isinstance(item, Value | list | tuple | bool) for item in index)
        may_share = not any(leaf.ndim for leaf in leaves_of(index) if isinstance(leaf, Value))
        may_share = may_share and not any(isinstance(item, list | tuple) for item in index)
    elif name == "einsum":
        may_share = len(given) == 1
    elif name in _REINTERPRETING or (name in _MAY_SHARE and same_dtype):
        may_share = True
    if not (is_view or may_share):
        return Traced(value)
    return Traced(value, base, (call, position) if is_view else None, base_writes=base.writes)
