"""One update of the weights, from one or more batches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Batch
from .cluster import Cluster
from .meters import Meters, Sums
from .objective import Objective, Term
from .placement import find_ddp, without_averaging
from .precision import Precision


class Stepper:
    """Runs forward, backward and the optimizer.

    The gradient is that of the loss on all of a step's samples at once, however they are spread
    over batches and processes.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        objective: Objective,
        meters: Meters,
        precision: Precision,
        cluster: Cluster,
        *,
        check_finite: bool,
    ) -> None:
        self.model, self.optimizer, self.objective = model, optimizer, objective
        self.meters, self.precision, self.cluster = meters, precision, cluster
        self.check_finite = check_finite
        self.scaler = precision.scaler()
        self._parameters = list(model.parameters())
        # DDP averages only what was trainable when it was made.
        replicated = find_ddp(model) is not None
        self._frozen = [p for p in self._parameters if replicated and not p.requires_grad]
        # A forward pass on bad data spoils batch norm's statistics before any loss is known.
        self._statistics = [
            buffer
            for name, buffer in model.named_buffers()
            if check_finite and name.rpartition(".")[2] in ("running_mean", "running_var")
        ]
        self._backup = [buffer.clone() for buffer in self._statistics]

    def step(self, batches: Sequence[Batch], number: int) -> dict[str, float]:
        """Take the step that is `number` from 1, and return its losses."""
        if any(parameter.requires_grad for parameter in self._frozen):
            raise RuntimeError(
                "a parameter was unfrozen during training, and DDP would not average its gradient\n"
                "  hint: unfreeze it between two calls to fit"
            )
        for parameter in self._parameters:
            parameter.grad = None
        _copy(self._backup, self._statistics)
        sums = Sums()
        seen: Tensor | None = None
        for batch in batches:
            last = batch is batches[-1]
            try:
                with contextlib.nullcontext() if last else without_averaging(self.model):
                    seen = self._backward(batch, sums, seen, alone=len(batches) == 1)
            except Exception as error:
                error.add_note(f"  in step {number}: {batch}")
                raise

        losses = self.objective.logs(sums.compute(self.cluster))
        if self.check_finite:
            self._require_finite(losses, number)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return losses

    def _backward(
        self, batch: Batch, sums: Sums, seen: Tensor | None, *, alone: bool
    ) -> Tensor | None:
        """Add one batch's gradient. `seen` is the weight of the step's batches so far."""
        with self.precision.autocast():
            outputs = batch.feed(self.model)
            terms = self.objective.terms(outputs, batch)
        if alone and self.cluster.size == 1:
            loss = self.objective.total({name: term.value for name, term in terms.items()})
        else:
            loss, seen = self._part_of_loss(terms, batch, seen)
        sums.add(terms)
        self.meters.update(outputs, batch, terms)
        del outputs  # Backward can free them as it goes.
        self.scaler.scale(loss).backward()
        return seen

    def _part_of_loss(
        self, terms: Mapping[str, Term], batch: Batch, seen: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Weigh this process's loss on one batch by its share of what the step counts."""
        device, size = self.cluster.device, self.cluster.size
        tallies = [term.tally.count for term in terms.values()]
        numbers = [0 if count is None else count for count in (*tallies, batch.samples)]
        local = torch.stack([_scalar(number, device) for number in numbers])
        overall = self.cluster.sum(local)
        # DDP and FSDP divide the summed gradients by the number of processes.
        shares = size * _divide(local, overall)
        loss = self.objective.total(
            {
                name: term.value
                * (size * bool(batch.samples) if term.tally.count is None else share)
                for (name, term), share in zip(terms.items(), shares, strict=False)
            }
        )
        if all(count is None for count in tallies):
            return loss, None

        # Later batches' counts are not known yet, so the gradients are kept as a running mean.
        weight = overall[0] if len(terms) == 1 else overall[-1]
        if seen is None:
            return loss, weight
        if gradients := self._gradients():
            torch._foreach_mul_(gradients, _divide(seen, seen + weight))
        return loss * _divide(weight, seen + weight), seen + weight

    def _require_finite(self, losses: dict[str, float], number: int) -> None:
        # From the end, so that a term is blamed before the sum.
        fault = next((name for name in reversed(losses) if not math.isfinite(losses[name])), None)
        if fault is not None:
            fact = f"{'the loss' if fault == 'loss' else f'the loss {fault!r}'} is {losses[fault]}"
            hint = "look for NaN or infinity in the data, or lower the learning rate"
        elif not self.scaler.is_enabled() and self.cluster.any(not _finite(self._gradients())):
            # With loss scaling an overflow is routine, and the scaler skips that step.
            fact = "the loss is finite but its gradient is not"
            hint = "look for a square root, a power, a logarithm or a division at 0"
        else:
            return
        _copy(self._statistics, self._backup)
        raise FloatingPointError(
            f"{fact} at step {number}; the weights are as they were before it\n  hint: {hint}"
        )

    def _gradients(self) -> list[Tensor]:
        """The memory that this process's gradients are in."""
        gradients: list[Any] = [g for p in self._parameters if (g := p.grad) is not None]
        return [
            g._values() if g.is_sparse else g if type(g) is Tensor else _local(g) for g in gradients
        ]


def _local(tensor: Any) -> Any:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _finite(tensors: list[Tensor]) -> bool:
    if not tensors:
        return True
    if any(tensor.dtype is not torch.float32 for tensor in tensors):
        return math.isfinite(torch.stack(torch._foreach_norm(tensors)).sum().item())
    # GradScaler's kernel does it in one call, which shows on a small model.
    found, one = tensors[0].new_zeros(()), tensors[0].new_ones(())
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, one)
    return not found.item()


def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        torch._foreach_copy_(destinations, sources)


def _scalar(number: Tensor | int, device: torch.device) -> Tensor:
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if isinstance(number, Tensor):
        return number.detach().to(device, dtype)
    return torch.full((), number, dtype=dtype, device=device)


def _divide(part: Tensor, whole: Tensor) -> Tensor:
    return part / whole.masked_fill(whole == 0, 1)
