"""Makes a model faster for inference, in a few replays that each do one thing."""

from __future__ import annotations

import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, TypeVar

import torch

from ... import functional as F, layers as L
from ...functional.normalization import channel_index
from ...functional.transformer.attention import split_heads
from ...graph import Layer, Model, Symbol
from ...graph.layer import describe, is_patched
from ...graph.model import is_plain_model
from ...graph.steps import FIRST_VALUE, Step
from ...graph.submodules.by_mode import ByMode
from ...graph.submodules.paths import ByPath
from ...graph.symbol import Node
from ...runtime.fused import IN_PLACE, DenseStack, Fused, is_fusable
from ..freezing import freeze
from .adapted_layers import LoRAConv, LoRADense
from .custom_code import CustomCode
from .folding import folded, joined, stacked, without_activation
from .inline import Inliner
from .lora_and_int8 import merged
from .replay import Call, Replay, require_model

Made = TypeVar("Made", bound=Layer)

_DROPOUTS = (L.Dropout, L.AlphaDropout, L.SpatialDropout, L.FeatureAlphaDropout, L.DropPath)
_LINEAR = (L.Dense, L.Conv, L.ConvTranspose, L.DepthwiseConv)
_SUMS = (operator.add, torch.add, torch.Tensor.add, F.residual)
_ACTIVATIONS = {getattr(F, name): name for name in IN_PLACE} | {
    getattr(space, name): name
    for space in (torch, torch.Tensor, torch.nn.functional)
    for name in ("relu", "relu6", "gelu", "silu", "sigmoid", "tanh")
    if hasattr(space, name)
}
_NON_DECREASING = ("relu", "relu6", "sigmoid", "tanh", "hard_sigmoid", "hard_tanh")

# Up to this many weights, calling a dense layer costs about as much as its arithmetic.
_SMALL = 128 * 128
_LONGEST_STACK = 16


def optimize(model: Model) -> Model:
    """A frozen copy of `model` that computes the same eval-mode outputs faster.

    It inlines composite layers, drops dropout, merges low-rank updates, folds batch norm into the
    layer before, joins dense layers that read one tensor, pools before activating, adds and
    activates in place, and runs small dense layers as one. A layer with a hook is left as it is.
    Torch modules and custom layers are opened as by `from_torch`, and a warning names any that
    cannot be.

    Examples:
        >>> model = rv.Sequential("batch 1 8 8", L.Conv(4, 3), L.BatchNorm(), L.Dropout(0.5))
        >>> [name for name, _ in rv.optimize(model).named_children()]
        ['conv_0']
    """
    require_model(model, "optimize")
    closed: dict[str, str] = {}
    result = freeze(_optimize(deepcopy(model).eval(), closed)).eval()
    for path, reason in closed.items():
        warnings.warn(
            f"optimize could not open {path}, and left it as it is: {reason}", stacklevel=2
        )
    return result


def _optimize(model: Model, closed: dict[str, str]) -> Model:
    """Optimize in place. `closed` gains each layer that could not be opened, with the reason."""
    _Inlining(model, closed).apply()
    # Fusing removes intermediate values, so attach their assertions to the first input.
    claims = tuple(claim for claims in model._graph.asserted.values() for claim in claims)
    model._graph = replace(model._graph, asserted={FIRST_VALUE: claims})
    for stage in (_Folding, _Joining, _Fusing, _Stacking):
        stage(model).apply()
    return model


def _is_plain(target: Any, kinds: Sequence[type] | None = None) -> bool:
    """Whether `target` is a layer, exactly of one of `kinds`, with no hook or patch."""
    if not isinstance(target, Layer) or (kinds is not None and type(target) not in kinds):
        return False
    return not (target._forward_hooks or target._forward_pre_hooks or is_patched(target))


class _Stage(Replay):
    """One optimization pass. It may merge a call with the call that produced its input."""

    keeps_unused = False

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        graph = model._graph
        self._uses = Counter(
            [*(s for step in graph.steps for s in step.reads), *graph.output_slots]
        )
        self._read_once: set[Node] = set()
        self._made: dict[Any, Any] = {}

    def step(self, step: Step, call: Call) -> Any:
        result = self.call(call)
        if isinstance(result, Symbol) and self._uses[step.writes[0] or 0] == 1:
            self._read_once.add(result.node)
        return result

    def source_of(self, x: Any) -> Call | None:
        """The call of a layer that made `x`, if nothing else reads `x`."""
        if not isinstance(x, Symbol) or x.node not in self._read_once:
            return None
        node = x.node
        if not _is_plain(node.target) or node.kwargs:
            return None
        return Call(node.target.name, node.target, node.args, {}, node.site)

    def once(self, make: Callable[..., Made], *args: Any, **kwargs: Any) -> Made:
        """Call `make` once for the same arguments, so that shared layers stay shared."""
        key = (make, args, *kwargs.items())
        if key not in self._made:
            self._made[key] = make(*args, **kwargs)
        return self._made[key]  # type: ignore[no-any-return]


class _Inlining(Inliner, _Stage):
    def __init__(self, model: Model, closed: dict[str, str]) -> None:
        super().__init__(model)
        self._closed, self._custom = closed, CustomCode()
        self._optimized: set[Model] = set()

    def weight(self, path: str, tensor: torch.Tensor) -> Symbol:
        """Move a weight that steps read directly to the model, as its layer may be folded."""
        return super().weight(path.replace(".", "_"), tensor)

    def call(self, call: Call) -> Any:
        target, first = call.target, call.args[0] if call.args else None
        if target is F.dropout and not call.kwargs["training"] and first is not None:
            return first
        if not _is_plain(target):
            return super().call(call)
        if self.can_inline(call):
            return self.inline(call)
        if is_plain_model(target):
            if target not in self._optimized:
                self._optimized.add(_optimize(target, self._closed))
        elif isinstance(opened := self._custom.opened(call), Call):
            return self.inline(opened)
        elif opened is not None:
            self._closed[describe(target, call.path)] = opened
        if first is None:
            return super().call(call)

        kind, activation = type(target), vars(target).get("activation")
        if kind in _DROPOUTS or (kind is L.Activation and activation is None):
            return first
        if kind is ByMode:
            return call.args[1]
        if kind in (LoRADense, LoRAConv):
            return self.call(call._replace(target=self.once(merged, target)))
        if kind is L.Add and len(first) == 2:
            return super().call(call._replace(target=operator.add, args=tuple(first)))
        if kind in (L.Activation, *_LINEAR) and activation in _ACTIVATIONS:
            if kind is not L.Activation:
                first = super().call(call._replace(target=self.once(without_activation, target)))
            return super().call(call._replace(target=activation, args=(first,)))
        return super().call(call)


class _Folding(_Stage):
    def call(self, call: Call) -> Any:
        if _is_plain(call.target, [L.BatchNorm]) and call.args:
            x = call.args[0]
            source = self.source_of(x)
            if source and type(source.target) in _LINEAR and source.target.activation is None:
                channels: Any = getattr(source.target, "channels", "last")
                if channel_index(x, channels) == channel_index(x, call.target.channels):
                    call = source._replace(target=self.once(folded, source.target, call.target))
        return super().call(call)


class _Joining(_Stage):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._siblings: dict[int, list[Any]] = defaultdict(list)
        self._parts: dict[int, list[Symbol]] = {}
        # Anything else may need contiguous memory, as `view` does.
        takes_slices = (split_heads, operator.mul, *_ACTIVATIONS)
        self._needs_contiguous = set(model._graph.output_slots)
        for step in model._graph.steps:
            if self._is_projection(step):
                self._siblings[step.reads[0]].append(ByPath(model)[step.name])
            if step.function not in takes_slices:
                self._needs_contiguous.update(step.reads)

    def _is_projection(self, step: Step) -> bool:
        layer: Any = ByPath(self.model)[step.name] if step.function is None else None
        return step.is_simple and _is_plain(layer, [L.Dense]) and layer.activation is None

    def step(self, step: Step, call: Call) -> Any:
        siblings = self._siblings[step.reads[0]] if self._is_projection(step) else []
        if len(siblings) < 2 or len({layer.weight.dtype for layer in siblings}) > 1:
            return self.call(call)
        if step.reads[0] not in self._parts:
            layer = self.once(joined, *siblings)
            whole = self.call(call._replace(path=f"{call.path}_joined", target=layer))
            arguments = whole, [sibling.units for sibling in siblings], -1
            self._parts[step.reads[0]] = [*self.call(call._replace(target=F.split, args=arguments))]
        part = self._parts[step.reads[0]].pop(0)
        if step.writes[0] in self._needs_contiguous:
            return self.call(call._replace(target=torch.Tensor.contiguous, args=(part,)))
        return part


class _Fusing(_Stage):
    def call(self, call: Call) -> Any:
        fused = None
        if len(call.args) == 2 and call.target in _SUMS and not call.kwargs:
            fused = self._added(*call.args) or self._added(*call.args[::-1])
        elif len(call.args) == 1 and call.kwargs in ({}, {"inplace": False}):
            if call.target in _ACTIVATIONS:
                fused = self._activated(call.args[0], _ACTIVATIONS[call.target])
            elif _is_plain(call.target, [L.MaxPool]):
                fused = self._pooled_first(call)
        return super().call(fused or call)

    def _added(self, residual: Any, y: Any) -> Call | None:
        source = self.source_of(y)
        if source is None or not is_fusable(source.target) or not isinstance(residual, Symbol):
            return None
        if (residual.shape, residual.dtype) != (y.shape, y.dtype):
            return None
        fused = self.once(Fused, source.target)
        return source._replace(target=fused, args=(*source.args, residual))

    def _activated(self, y: Any, activation: str) -> Call | None:
        source = self.source_of(y)
        if source is None:
            return None
        layer = source.target
        if type(layer) is Fused and layer.activation is None:
            layer = layer.layer
        if not is_fusable(layer):
            return None
        return source._replace(target=self.once(Fused, layer, activation=activation))

    def _pooled_first(self, pool: Call) -> Call | None:
        """Max pooling commutes with a non-decreasing activation, and leaves it fewer values."""
        source = self.source_of(pool.args[0])
        if not source or type(source.target) is not Fused or len(source.args) > 1:
            return None
        if source.target.activation not in _NON_DECREASING or pool.target.dilation != 1:
            return None  # a dilated window may be all padding
        y = super().call(source._replace(target=source.target.layer))
        fused = self.once(Fused, pool.target, activation=source.target.activation)
        return pool._replace(target=fused, args=(y,))


class _Stacking(_Stage):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._members: dict[Layer, tuple[Layer, ...]] = {}

    def call(self, call: Call) -> Any:
        source = self.source_of(call.args[0]) if self._is_small(call) else None
        if source and (self._is_small(source) or source.target in self._members):
            members = (*self._members.get(source.target, [source.target]), call.target)
            if len(members) <= _LONGEST_STACK:
                stack: DenseStack = self.once(stacked, *members)
                self._members[stack] = members
                call = source._replace(path=call.path, target=stack)
        return super().call(call)

    def _is_small(self, call: Call) -> bool:
        layer = call.target.layer if _is_plain(call.target, [Fused]) else call.target
        if not _is_plain(layer, [L.Dense]) or layer.activation is not None or len(call.args) != 1:
            return False
        return not call.kwargs and call.args[0].ndim == 2 and layer.weight.numel() <= _SMALL
