"""Gradient accumulation that gives the gradient of one large batch, across batches and processes.

Each term of the loss is a sum divided by a count, such as the number of unpadded tokens. The counts
of later batches are not known yet, so the gradient is kept as a running mean. If the terms' counts
grow at different rates that is impossible, so all batches are counted first and then run again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.losses.totals import ratio
from ..optimizers.sharding import local_part
from ..shapes.torch_internals import foreach_mul_
from .data.batches import Batch, map_tensors
from .distributed.cluster import Cluster
from .distributed.gradients import Averaging
from .distributed.placement import unwrap
from .objective import scalars
from .objective.terms import Objective, Term
from .precision import Precision
from .randomness import RandomStream
from .snapshots import Snapshot

Counts = dict[str, Tensor]
Scale = Callable[[Tensor], Tensor]
Record = Callable[[Any, Batch, Mapping[str, Term]], None]


@dataclass(eq=False)
class Accumulator:
    """Runs the forward and backward passes of a step.

    Attributes:
        batch: The latest batch, for error messages.
    """

    model: nn.Module
    objective: Objective
    precision: Precision
    cluster: Cluster
    randomness: RandomStream
    batch: Batch | None = None

    def __post_init__(self) -> None:
        self._parameters = list(self.model.parameters())
        self._averaging = Averaging(self.model, self.cluster)

    def backward(self, batches: Sequence[Batch], scale: Scale, record: Record | None) -> None:
        """Set each `grad` from the scaled loss. `record` is called once for each batch."""
        if len(batches) == 1 and self.cluster.size == 1:
            self._zero_grad()
            terms = self._forward(batches[0], record)
            scale(self.objective.total({k: term.value for k, term in terms.items()})).backward()
            return
        undo, first = None, batches
        if len(batches) > 1 and self.objective.has_terms:
            # The batches may be run twice, and a model may modify its inputs in place.
            undo, first = self.snapshot(), [map_tensors(batch, Tensor.clone) for batch in batches]
        if (totals := self._backward_all(first, scale, record, None)) is not None:
            if undo is not None:
                undo()
            self._backward_all(batches, scale, None, totals)

    def snapshot(self) -> Callable[[], None]:
        """Return a function that restores the current buffers, attributes and random state."""
        modules = [*unwrap(self.model).modules(), *self.objective.modules]
        snapshots, random = [Snapshot(m) for m in modules], self.randomness.state_dict()

        def undo() -> None:
            for snapshot in snapshots:
                snapshot.restore()
            self.randomness.load_state_dict(random)

        return undo

    def gradients(self) -> list[Tensor]:
        """The gradients as dense local tensors that share their memory."""
        gradients: list[Any] = [g for p in self._parameters if (g := p.grad) is not None]
        local = [local_part(gradient) for gradient in gradients]
        return [g._values() if g.is_sparse else g for g in local]

    def _backward_all(
        self, batches: Sequence[Batch], scale: Scale, record: Record | None, totals: Counts | None
    ) -> Counts | None:
        """Accumulate gradients and return `None`, or return the `totals` for a second attempt."""
        self._zero_grad()
        seen: Counts = {}
        counting = False
        for index, batch in enumerate(batches, 1):
            last = index == len(batches)
            with contextlib.nullcontext() if last else self._averaging.no_sync():
                terms = self._forward(batch, record)
                local, now = self._count(terms, batch, seen)
                counting = counting or (totals is None and not self._rescale(seen, now))
                seen = now
                if not counting:
                    loss = scale(self._share_of_loss(terms, local, totals or seen))
                    (self._averaging.backward if last else Tensor.backward)(loss)
                del terms  # Without a backward pass, the graph would otherwise stay in memory.
        return seen if counting else None

    def _zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _forward(self, batch: Batch, record: Record | None) -> dict[str, Term]:
        self.batch = batch
        with self.precision.autocast():
            outputs = batch.feed(self.model)
            terms = self.objective.terms(outputs, batch)
        if record is not None:
            record(outputs, batch, terms)
        return terms

    def _count(
        self, terms: Mapping[str, Term], batch: Batch, seen: Counts
    ) -> tuple[Counts, Counts]:
        """This process's counts on one batch, and `seen` plus those of all the processes."""
        counts = [term.tally.count for term in terms.values()]
        numbers = [bool(batch.samples) if count is None else count for count in counts]
        on_host = self.cluster.size == 1 and not any(isinstance(x, Tensor) for x in numbers)
        local = scalars.stacked(numbers, torch.device("cpu") if on_host else self.cluster.device)
        now = dict(seen)
        for name, count, overall in zip(terms, counts, self.cluster.sum(local), strict=True):
            # A loss with `reduction="sum"` has no count, and is divided by 1.
            now[name] = torch.ones_like(overall) if count is None else overall + seen.get(name, 0)
        return dict(zip(terms, local, strict=True)), now

    def _rescale(self, seen: Counts, now: Counts) -> bool:
        """Scale the gradients by `seen / now`. Return False if that differs between terms."""
        if not seen:
            return True
        factor, *others = (ratio(count, now[name]) for name, count in seen.items())
        if others:
            # A term whose count is still 0 has added no gradient.
            numbers = scalars.read([factor, *others])
            if len(set(numbers) - {0}) > 1:
                return False
            factor = [factor, *others][numbers.index(max(numbers))]
        if gradients := self.gradients():
            foreach_mul_(gradients, factor)
        return True

    def _share_of_loss(self, terms: Mapping[str, Term], local: Counts, totals: Counts) -> Tensor:
        # The gradients are divided by the number of processes when they are averaged.
        shares = {k: self.cluster.size * ratio(local[k], totals[k]) for k in terms}
        loss: Tensor = self.objective.total({k: terms[k].value * shares[k] for k in terms})
        return loss
