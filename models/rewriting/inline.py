"""Inlines composite layers, so that the calls inside them become steps of the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import functional as F, layers as L
from ...functional.activations import ACTIVATIONS
from ...graph import Input, Layer, Model
from ...graph.layer import describe
from ...graph.model import is_plain_model
from ...graph.symbol import symbols_in
from ...shapes.compiler import with_own_code
from ...shapes.requirements import collecting
from .replay import Call, Replay, variant

# Layers that have no weights of their own, and whose mode matters only to their `dropout`.
_COMPOSITES = (
    L.Chain,
    L.Residual,
    L.Parallel,
    L.SeparableConv,
    L.TransformerBlock,
    L.MultiHeadAttention,
    L.FeedForward,
)
# They pass these arguments on without reading them, so each may be an input that defaults to None.
_PASSED_ON = ("mask", "context_mask", "bias", "positions")


class Attend(Layer):
    """`F.attention` as a layer, since only a layer may take an input whose default is None."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        return F.attention(query, key, value, **options)


class Inliner(Replay):
    """A replay that can inline a call. The layer at `block.attention` becomes `block_attention`."""

    def can_inline(self, call: Call) -> bool:
        layer, given = call.target, symbols_in((call.args, call.kwargs))
        if isinstance(layer, Model):
            is_whole = len(given) == len(layer._entry.ports) and not may_be_absent(given)
            return is_whole and is_plain_model(layer)
        looked_at = [value for key, value in call.kwargs.items() if key not in _PASSED_ON]
        if type(layer) not in _COMPOSITES or may_be_absent((call.args, looked_at)):
            return False
        activation = vars(layer).get("activation")
        is_known = getattr(activation, "func", activation) in ACTIVATIONS.values()
        return is_known and all(isinstance(child, Layer) for child in layer.children())

    def inline(self, call: Call) -> Any:
        """Record the calls inside this one, and keep its requirements on the sizes."""
        inline = self._inline_model if isinstance(call.target, Model) else self._inline_composite
        with collecting() as needed:
            result = inline(call)
        who = f"{describe(call.target, call.path)} at {call.site}"
        for symbol in symbols_in(result):
            symbol.require(requirement.of(who) for requirement in needed)
        return result

    def _inline_model(self, call: Call) -> Any:
        model = call.target
        given = model._entry.gather(call.args, call.kwargs)
        sizes = model._entry.check(given, model._current_dtype())
        return self.through(model, given, sizes, f"{call.path}.")

    def _inline_composite(self, call: Call) -> Any:
        shell = variant(call.target, type(call.target))
        for key, child in call.target._modules.items():
            shell._modules[key] = None if child is None else self._child_recorder(call, key)
        # Rename it: symbols are rejected inside a `forward`, whose train/eval mode would be lost.
        result = with_own_code(type(shell).forward, "opened")(shell, *call.args, **call.kwargs)
        if isinstance(shell, L.MultiHeadAttention) and may_be_absent(call.kwargs):
            node = symbols_in(result)[0].node
            while node.target is not F.attention:
                node = node.inputs[0].node
            node.target = Attend()
            self.names.give(node.target, call.path)
        return result

    def _child_recorder(self, outer: Call, key: str) -> Callable[..., Any]:
        path, child = f"{outer.path}.{key}", outer.target._modules[key]
        return lambda *args, **kwargs: self.call(Call(path, child, args, kwargs, outer.site))


def may_be_absent(tree: Any) -> bool:
    return any(isinstance(x, Input) and x.default is None for x in symbols_in(tree))
