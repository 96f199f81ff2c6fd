"""Reads a padding mask, whichever of the usual conventions it follows."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ...functional.trees.nodes import Path
from .probe import Tensors


@dataclass(frozen=True)
class PaddingMask:
    """The input at `path`, which holds `keep` at the kept positions and `pad` at the others."""

    path: Path
    keep: float
    pad: float

    def kept(self, inputs: Tensors) -> Tensor:
        return inputs[self.path] == self.keep

    def holding(self, inputs: Tensors, kept: Tensor) -> Tensors:
        """`inputs` with a mask that keeps the positions where `kept` is true."""
        mask = torch.full_like(inputs[self.path], self.pad)
        return inputs | {self.path: mask.masked_fill(kept.to(mask.device), self.keep)}

    def padded(self, inputs: Tensors, output: Tensor) -> Tensor | None:
        """Where an output is at a padded position, if its first axes are the mask's."""
        padded = ~self.kept(inputs).squeeze()
        if padded.ndim == 2 and output.is_floating_point():
            for each in (padded, padded.T):
                if output.shape[:2] == each.shape:
                    return each.to(output.device)[(..., *[None] * (output.ndim - 2))]
        return None


def conventions(path: Path, mask: Tensor, batch_axis: int) -> list[PaddingMask]:
    """What the values of a mask may mean. It is empty if they are not those of a mask.

    Ranvier and `transformers` mark the kept positions, and `torch.nn` marks the padding. No sample
    is all padding, so one that has a single value shows which it is.
    """
    values = mask.unique().tolist()
    if len(values) == 2 and values[0] < 0 and values[1] == 0:  # it is added to the scores
        return [PaddingMask(path, 0, values[0])]
    if not set(values) <= {0, 1}:
        return []
    if mask.is_floating_point() and values == [0]:
        return [PaddingMask(path, 0, -torch.inf), PaddingMask(path, 0, 1)]
    rows = mask.movedim(batch_axis, 0).flatten(1)
    possible = [keep for keep in (1, 0) if (rows == keep).any(1).all()]
    return [PaddingMask(path, keep, 1 - keep) for keep in possible or (1, 0)]
