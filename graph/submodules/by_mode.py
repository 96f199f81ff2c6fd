"""Steps that run only in training, or only in evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ...shapes.errors import ShapeError, format_shape
from ...shapes.requirements import agree
from ...shapes.spec import Spec
from ..layer import Layer, any_layout
from ..steps import Step


class ByMode(Layer):
    """Returns its first argument in training, and its second in evaluation.

    A model skips the steps that only the other argument needs, and passes None for it.
    """

    def output_shape(self, in_training: Any, in_evaluation: Any) -> Spec:
        chosen = self.forward(in_training, in_evaluation)
        if isinstance(in_training, Spec) and isinstance(in_evaluation, Spec):
            a, b = in_training.shape, in_evaluation.shape
            if len(a) != len(b) or not all(map(agree, a, b)):
                raise ShapeError(
                    f"got {format_shape(a)} for training, but {format_shape(b)} for evaluation"
                )
        return Spec(chosen.shape, chosen.dtype)

    def forward(self, in_training: Any, in_evaluation: Any) -> Any:
        return in_training if self.training else in_evaluation

    memory_layout = any_layout


def needed_steps(steps: Sequence[Step], outputs: Sequence[int], layers: Any = None) -> list[Step]:
    """The steps that the slots `outputs` depend on: in the `layers`' modes, or else in any."""
    needed, kept = set(outputs), []
    for step in steps[::-1]:
        if any(slot in needed for slot in step.writes):
            kept.append(step)
            layer = layers[step.name] if layers is not None and step.boxed[0] is None else None
            is_choice = isinstance(layer, ByMode) and step.is_simple
            needed.update([layer.forward(*step.reads)] if is_choice else step.reads)  # type: ignore[union-attr]
    return kept[::-1]
