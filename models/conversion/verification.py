"""Runs a module and the model made from it on the same random data, and compares the results."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...functional.trees.containers import deep_flatten, deep_new
from ...functional.trees.nodes import format_path
from ...graph import Input, Model
from ...graph.module_state import preserved
from ...ops.table import operation_name
from ...runtime.plan import plain_steps
from ...shapes.dims import evaluate
from .errors import KEEP_AS_LAYER, ConversionError
from .size_search import find_sizes
from .tracing.attributes import restoring_attributes
from .tracing.sizes import Comparison
from .tracing.trace import Trace
from .tracing.tracer import Tracer

CANNOT_RUN = "the module does not run"

_SAMPLE = 4096  # values kept of each gradient, so that a large model's are not held twice
_SMALL_MODEL = 10**7  # parameters
_SEED = 0x5EED_C0DE  # not one that a `forward` would set itself
_GROWTH = 16  # how much larger than the examples an input may be
_LARGE = 2.0**12  # a custom backward may clip only large gradients

Results = dict[str, dict[str, Tensor]]


class Verifier:
    """Compares `model` with the module that `tracer` traced.

    Args:
        inputs: The model's container of inputs.
        given: The example tensors that the user passed for some of them.

    Attributes:
        is_small: Whether a further run costs little.
        error: What either of the two raised in the last comparison, if anything.
    """

    def __init__(
        self,
        tracer: Tracer,
        model: Model,
        inputs: Any,
        given: dict[Input, Tensor],
        examples: dict[str, int],
        traces: list[Trace],
    ) -> None:
        self._tracer, self._model, self._inputs = tracer, model, inputs
        self._given, self._examples = given, examples
        self._custom = [site for trace in traces for site in trace.custom_functions]
        self._skips_layers = [bool(trace.random_branches) for trace in traces]
        self.is_small = sum(p.numel() for p in model.parameters()) < _SMALL_MODEL
        self.error: Exception | None = None

    def verify(self) -> None:
        """Compare at sizes other than the examples, in both modes. Raises `ConversionError`."""
        examples, requirements = self._examples, self._model._graph.requirements

        def sizes_near(batch: int, change: int) -> dict[str, int]:
            start = {name: batch if n < 8 else max(n + change, 1) for name, n in examples.items()}
            return find_sizes(requirements, start) or examples

        runs = [(False, sizes_near(2, 3), False), (True, sizes_near(2, 3), True)]
        runs.append((False, sizes_near(1, -5), True))
        if self.is_small:
            runs += [(False, sizes_near(4, 6), True), (True, sizes_near(3, -2), False)]
        if (least := sizes_near(1, -max(examples.values(), default=0))) != runs[2][1]:
            runs.append((False, least, False))
        for training, sizes, gradients in runs:
            difference = self.difference(training, sizes, gradients)
            if difference is CANNOT_RUN and gradients:
                difference = self.difference(training, sizes := self._examples)
            if difference is CANNOT_RUN and gradients:  # it may be written only for inference
                difference = self.difference(training, sizes, gradients=False)
            if difference and (gradients or difference is not CANNOT_RUN):
                raise self._refusal(difference, training, sizes) from self.error

    def verify_requirements(self) -> None:
        """Raise `ConversionError` unless the module fails where a requirement is not met."""
        rules = self._model._graph.requirements
        for rule in rules:
            broken = Comparison.of(rule).opposite()
            others = [other for other in rules if other is not rule]
            sizes = find_sizes([broken, *others], self._examples)
            sizes = sizes or find_sizes([broken], self._examples)
            if sizes and not (
                self.is_affordable(sizes) and self.difference(False, sizes, False) is CANNOT_RUN
            ):
                raise ConversionError(f"{rule.needed_by} would need {rule}")

    def _refusal(self, difference: str, training: bool, sizes: dict[str, int]) -> ConversionError:
        where = "in training" if training else "in evaluation"
        where += "".join(f", {name}={size}" for name, size in sizes.items())
        if difference is CANNOT_RUN:
            return ConversionError(
                f"it fails on random inputs ({where}), so nothing can be checked: {self.error}",
                "correct the patterns, or pass example tensors that it takes",
            )
        if self._custom and "gradient" in difference:
            fact = "a custom autograd Function has a backward that is not its forward's derivative"
            hint = (
                "call it through an L.Lambda, which from_torch keeps whole, or use detach(); for "
                "a checkpoint, pass use_reentrant=False"
            )
            return ConversionError(fact, hint, self._custom[0])
        return ConversionError(
            f"the converted model would differ from it ({where}): {difference}",
            f"look for code that acts otherwise when it is traced, and {KEEP_AS_LAYER}",
        )

    def is_affordable(self, sizes: dict[str, int]) -> bool:
        def count(at: dict[str, int]) -> int:
            return sum(math.prod(evaluate(n, at) for n in x.shape) for x in self._tracer.inputs)

        return count(sizes) <= max(_GROWTH * count(self._examples), _SAMPLE)

    def difference(
        self, training: bool, sizes: dict[str, int], gradients: bool = True, scale: float = 1.0
    ) -> str | None:
        """What differs, or `CANNOT_RUN`, or None. Without `gradients` the fast path is checked."""
        module, model = self._tracer.module, self._model

        def original(tensors: list[Tensor]) -> Any:
            args, kwargs = self._tracer.with_inputs(tensors)
            return module(*args, **kwargs)

        def converted(tensors: list[Tensor]) -> Any:
            given = dict(zip(self._tracer.inputs, tensors, strict=True))
            args = deep_new(tuple(self._inputs), given.__getitem__)
            # The fast path changes strides, and with them the places that dropout draws.
            return (
                model._run(plain_steps(model), args, {}) if training or gradients else model(*args)
            )

        seeds = _extreme_seeds() if self._skips_layers[training] else [None]
        for seed in seeds:
            run = partial(self._run, training=training, gradients=gradients, reseed=seed)
            usable = self._first_usable(partial(run, module, original), sizes, scale)
            if usable is None:
                return CANNOT_RUN
            try:
                self.error, found = None, run(model, converted, usable[0])
            except Exception as error:
                self.error = error
                return f"it raises {type(error).__name__}: {error}"
            if difference := _first_difference(usable[1], found, self._tracer.members.dtype):
                return difference
        return None

    def _first_usable(
        self, run: Callable[[list[Tensor]], Results], sizes: dict[str, int], scale: float
    ) -> tuple[list[Tensor], Results] | None:
        """Inputs that the module takes, if possible with finite results, and those results."""
        usable = None
        for has_gradient in (True, False):  # some modules set `requires_grad` on their input
            for tensors in self._random_inputs(sizes, scale):
                tensors = [
                    x.requires_grad_(has_gradient and x.is_floating_point()) for x in tensors
                ]
                try:
                    usable = tensors, run(tensors)
                except Exception as error:
                    self.error = error
                    continue
                if all(x.isfinite().all() for kind in usable[1].values() for x in kind.values()):
                    break
            if usable is not None:
                break
        return usable

    def _random_inputs(self, sizes: dict[str, int], scale: float) -> Iterator[list[Tensor]]:
        """Inputs to try in turn. The later ones suit masks, small vocabularies and logarithms."""
        generator, device = torch.Generator().manual_seed(0), self._tracer.members.device
        for draw, high in ((torch.randn, 8), (torch.randn, 2), (torch.rand, 2), (torch.rand, 1)):
            tensors = []
            for x in self._tracer.inputs:
                shape = [evaluate(size, sizes) for size in x.shape]
                options: Any = {"generator": generator, "device": "cpu"}
                if x in self._given:
                    tensor = self._given[x].detach()
                elif x.dtype.is_floating_point or x.dtype.is_complex:
                    tensor = scale * draw(shape, dtype=x.dtype, **options)
                elif high == 1:
                    tensor = torch.ones(shape, dtype=x.dtype)
                else:
                    tensor = torch.randint(
                        min(high, 2) if x.dtype == torch.bool else high, shape, **options
                    )
                    if tensor.ndim > 1 and shape[-1] > 1:  # no row of a mask is all masked
                        tensor[..., 0], tensor[..., -1] = 1, 0
                tensors.append(tensor.to(device, x.dtype))
            yield tensors

    def _run(
        self,
        module: nn.Module,
        call: Callable[[list[Tensor]], Any],
        tensors: list[Tensor],
        *,
        training: bool,
        gradients: bool,
        reseed: int | None,
    ) -> Results:
        leaves = {f"input {position}": x for position, x in enumerate(tensors)}
        with (
            restoring_attributes(module),
            preserved(module, tensors),
            warnings.catch_warnings(action="ignore"),
        ):
            module.train(training)
            torch.manual_seed(_SEED)
            with torch.set_grad_enabled(gradients), _Comparable(reseed):
                result = call([x.clone() for x in leaves.values()])
            outputs = {
                f"the output at {format_path(path)}" if path else "the output": y
                for path, y in deep_flatten(result)[0].items()
            }
            state = module.state_dict(keep_vars=True)
            found = {
                "outputs": {name: y.detach() for name, y in outputs.items()},
                "buffers": {
                    name: x.clone() for name, x in state.items() if not isinstance(x, nn.Parameter)
                },
            }
            sources = {name: x for name, x in (leaves | state).items() if x.requires_grad}
            for scale in (1.0, _LARGE)[: gradients + (gradients and bool(self._custom))]:
                found[f"gradients times {scale}"] = _gradients([*outputs.values()], sources, scale)
        return found


class _Comparable(TorchFunctionMode):
    """Skips torch's checks on values, which random inputs may fail.

    With a `seed`, every call starts from it. A layer that one side skips then shifts no later draw.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self._seed = seed

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if operation_name(func) == "_is_all_true":
            return True
        if self._seed is not None:
            torch.manual_seed(self._seed)
        return func(*args, **kwargs or {})


def _extreme_seeds() -> list[int | None]:
    """The seeds, of a few hundred, with the highest and the lowest first draw."""
    draws = {
        s: float(torch.rand((), generator=torch.Generator().manual_seed(s), device="cpu"))
        for s in range(300)
    }
    return [max(draws, key=draws.__getitem__), min(draws, key=draws.__getitem__)]


def _gradients(
    outputs: list[Tensor], sources: dict[str, Tensor], scale: float
) -> dict[str, Tensor]:
    """A sample of each gradient of a random weighted sum of the outputs, and its norm."""
    generator = torch.Generator().manual_seed(1)
    weights = [scale * torch.randn(y.shape, generator=generator, device="cpu") for y in outputs]
    pairs = [(y, w.to(y)) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
    found: Any = [None] * len(sources)
    if pairs and sources:
        ends, cotangents = zip(*pairs, strict=True)
        starts = [*sources.values()]
        found = torch.autograd.grad(ends, starts, cotangents, retain_graph=True, allow_unused=True)
    samples = {}
    for (name, x), gradient in zip(sources.items(), found, strict=True):
        flat = (torch.zeros_like(x) if gradient is None else gradient.to_dense()).flatten()
        sample = flat[:: len(flat) // _SAMPLE + 1]
        samples[f"the gradient of {name}"] = torch.cat([sample, flat.norm()[None].to(sample)])
    return samples


def _first_difference(expected: Results, found: Results, dtype: torch.dtype) -> str | None:
    for kind, tensors in expected.items():
        if tensors.keys() != found[kind].keys():
            return f"only one has {min(tensors.keys() ^ found[kind].keys())}"
        # A gradient that should be zero is rounding noise, on the scale of the largest one.
        is_gradient = kind.startswith("gradients")
        largest = max(map(_norm, tensors.values()), default=0.0) if is_gradient else 0.0
        for name, a in tensors.items():
            b = found[kind][name]
            if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
                return f"{name} has another shape, dtype or device"
            is_exact = not (a.is_floating_point() or a.is_complex())
            eps = 0.0 if is_exact else max(torch.finfo(a.dtype).eps, torch.finfo(dtype).eps)
            allowed = math.sqrt(eps) * (1 + 4 * is_gradient) * _norm(a) + 16 * eps * largest
            same = (a == b) | (a.isnan() & b.isnan())
            gap = torch.where(same.cpu(), 0, _wide(a) - _wide(b)).norm().item()
            if not gap <= allowed:
                return f"{name} is off by {gap:.2g}, where its norm is {_norm(a):.2g}"
    return None


def _wide(x: Tensor) -> Tensor:
    return x.cpu().to(torch.promote_types(x.dtype, torch.float64))


def _norm(x: Tensor) -> float:
    """The norm of the ordinary values. A mask's huge ones would hide any difference."""
    wide = _wide(x)
    return float(torch.where(wide.abs() < 1e30, wide, 0).norm())
