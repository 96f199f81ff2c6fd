"""Recognises the chains that torch's fused kernels compute, and runs those kernels safely."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...shapes.eager import is_sharded
from ..arguments import arguments, factory_of, steps
from ..base import GradientTransformation
from ..leaves import HALF, Scalar
from ..masking import Mask
from ..moments import scale_by_adam, trace
from ..rates import add_decayed_weights, scale_by_learning_rate, scale_by_schedule
from ..rounding import full_precision, round_into
from ..schedules import Schedule
from ..sharding import local_parts
from ..stateless import identity, scale

_PLAIN = (Tensor, torch.nn.Parameter)


class Kernel(NamedTuple):
    """A fused kernel, and the arguments with which it does the work of a chain.

    Attributes:
        name: The kernel's name in `torch`.
        options: Its keywords, apart from the learning rate and weight decay.
        moments: The entries of a parameter's state that it takes.
        rate: The product of the chain's constant factors, as a learning rate.
        schedule: A further factor, as a function of the chain's own step count.
    """

    name: str
    options: dict[str, Any]
    moments: tuple[str, ...]
    weight_decay: float
    decay_mask: Mask | None
    rate: float
    schedule: Schedule | None

    def step(
        self,
        rows: Iterable[tuple[Tensor, Tensor, dict[str, Any], bool]],
        lr: Scalar,
        skip: Tensor | None,
    ) -> None:
        """Update each `(param, gradient, state, whether it decays)` in place, unless `skip`."""
        # The kernels take these tensors only as float32.
        given: dict[str, Any] = {"lr": lr.float() if isinstance(lr, Tensor) else lr}
        if skip is not None:
            given["found_inf"] = skip.float()
        names = (*self.moments, "count") if "nu" in self.moments else self.moments
        end = 2 + len(self.moments)
        batches: dict[tuple[Any, ...], list[Sequence[Tensor]]] = {}
        for param, gradient, state, decays in rows:
            tensors = [param, gradient, *[state[name] for name in names]]
            if type(param) not in _PLAIN:
                tensors = local_parts(tensors)
            if is_kernel_safe(tensors[:end]):
                batches.setdefault((decays, param.dtype, param.get_device()), []).append(tensors)
            else:
                exact = full_precision(param, state)
                self._step_on_copies(local_parts([exact, *tensors[1:]]), end, given, decays)
                if exact is not param:
                    round_into(param, state, exact)
        for (decays, _, _), batch in batches.items():
            self._launch(batch, given, decays)

    def _step_on_copies(
        self, tensors: list[Tensor], end: int, given: dict[str, Any], decays: bool
    ) -> None:
        param = tensors[0]
        copies = [tensor.to(param).contiguous() for tensor in tensors[:end]]
        copies += [count.to(param.device) for count in tensors[end:]]
        self._launch([copies], given, decays)
        for tensor, copy in zip(tensors, copies, strict=True):
            if copy is not tensor and tensor is not tensors[1]:
                tensor.copy_(copy)

    def _launch(self, batch: list[Sequence[Tensor]], given: dict[str, Any], decays: bool) -> None:
        params, gradients, *state = zip(*batch, strict=True)
        if "nu" in self.moments:
            mu, nu, counts = state
            if "found_inf" in given:
                torch._foreach_add_(list(counts), 1 - given["found_inf"], alpha=1)
            elif counts[0].is_cpu:
                # Given a number, the CPU loop would wrap it in a new tensor for each count.
                torch._foreach_add_(list(counts), counts[0].new_ones(()), alpha=1)
            else:
                torch._foreach_add_(list(counts), 1)
            state = [mu, nu, (), counts]
        decay = self.weight_decay if decays else 0.0
        kernel = getattr(torch, self.name)
        kernel(params, gradients, *(state or [()]), weight_decay=decay, **given, **self.options)
        # The kernels skip this, so a retained graph would silently use the new values.
        torch.autograd.graph.increment_version(params)


def is_kernel_safe(tensors: list[Tensor]) -> bool:
    """True if the kernels are right on these. They ignore strides, and fail in half precision."""
    param, last = tensors[0], tensors[-1]
    dtype = param.dtype
    if dtype in HALF or tensors[1].dtype is not dtype or last.dtype is not dtype:
        return False
    if last.get_device() != param.get_device():
        return False
    if all(map(Tensor.is_contiguous, tensors)):
        return True
    layout = torch.channels_last_3d if param.ndim == 5 else torch.channels_last
    return all(tensor.is_contiguous(memory_format=layout) for tensor in tensors)


def can_fuse(param: Tensor) -> bool:
    """Whether the kernels exist for this parameter's type and device."""
    return (type(param) in _PLAIN or is_sharded(param)) and (param.is_cpu or param.is_cuda)


def recognise(tx: GradientTransformation) -> Kernel | None:
    """Find the kernel for a chain of this form, where brackets mark what may be left out.

    `[add_decayed_weights] [scale_by_adam | trace] [add_decayed_weights] factors`

    The factors are `scale`, `scale_by_learning_rate` and `scale_by_schedule`, with at most one
    schedule among them. Decay comes once at most, and after `trace` not at all.
    """
    todo = [(factory_of(x), arguments(x)) for x in steps(tx) if factory_of(x) is not identity]
    if any(isinstance(value, Tensor) for _, given in todo for value in given.values()):
        return None

    def take(factory: Any) -> dict[str, Any]:
        return todo.pop(0)[1] if todo and todo[0][0] is factory else {}

    coupled, adam = take(add_decayed_weights), take(scale_by_adam)
    decoupled = take(add_decayed_weights) if adam and not coupled else {}
    heavy_ball = {} if adam else take(trace)
    decay = coupled or decoupled or {"weight_decay": 0.0, "mask": None}
    factors = _factors(todo)
    if factors is None or callable(decay["weight_decay"]):
        return None
    common = (float(decay["weight_decay"]), decay["mask"], *factors)

    if adam:
        # With no `eps`, the kernel turns a zero gradient into NaN.
        if adam["nesterov"] or adam["eps_root"] or adam["mu_dtype"] or not adam["eps"]:
            return None
        options = {"beta1": adam["b1"], "beta2": adam["b2"], "eps": adam["eps"]}
        name = "_fused_adamw_" if decoupled else "_fused_adam_"
        return Kernel(name, {**options, "amsgrad": False, "maximize": False}, ("mu", "nu"), *common)

    if heavy_ball.get("accumulator_dtype"):
        return None
    momentum = heavy_ball.get("decay", 0.0)
    options = {"momentum": momentum, "nesterov": bool(momentum and heavy_ball["nesterov"])}
    options |= {"dampening": 0.0, "maximize": False, "is_first_step": False}
    return Kernel("_fused_sgd_", options, ("trace",) if momentum else (), *common)


def _factors(todo: list[tuple[Any, dict[str, Any]]]) -> tuple[float, Schedule | None] | None:
    rate, schedules = -1.0, []
    for factory, given in todo:
        if factory is scale:
            factor = given["step_size"]
        elif factory is scale_by_schedule:
            factor = given["step_size_fn"]
        elif factory is scale_by_learning_rate:
            factor = given["learning_rate"]
            if factor is not None and given["flip_sign"]:
                rate = -rate
        else:
            return None
        if callable(factor):
            schedules.append(factor)
        elif factor is not None:
            rate *= float(factor)
    return None if len(schedules) > 1 else (rate, schedules[0] if schedules else None)
