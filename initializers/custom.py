"""Lets any callable serve as an initializer."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..shapes.errors import ShapeError, format_shape
from ..shapes.signatures import signature_of
from .base import Initializer, Request


@dataclass(frozen=True, repr=False, eq=False)
class Custom(Initializer):
    """A user's function of a shape, or one that fills a tensor in place. See `get`."""

    function: Callable[..., Any]
    _needs_floats = False

    @property
    def name(self) -> str:
        function = self.function
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", type(function).__name__)

    def __repr__(self) -> str:
        return self.name

    def _draw(self, request: Request) -> Tensor:
        # NumPy's `dtype` and `device` are not torch's, and its result is converted afterwards.
        foreign = getattr(self.function, "__module__", None) == "numpy"
        parameters = {} if foreign else _parameters(self.function)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        already_bound = getattr(self.function, "keywords", ())
        in_place = self.name.endswith("_") or next(iter(parameters), "") == "tensor"
        keywords = {
            name: getattr(request, name)
            for name in ("dtype", "device", "generator", "fans")
            if (name in parameters or (takes_any and not in_place)) and name not in already_bound
        }
        # A function that names `generator` is trusted to use it.
        seed_source = None if "generator" in parameters else request.generator

        with _globals_seeded_from(seed_source), request.device, torch.no_grad():
            if in_place:
                dtype = request.working_dtype if request.dtype.is_floating_point else request.dtype
                values = torch.zeros(request.shape, dtype=dtype)
                self.function(values, **keywords)
                return values
            try:
                result = self.function(request.shape, **keywords)
            except (AttributeError, TypeError) as error:
                error.add_note(
                    f"The initializer {self!r} was given the shape {format_shape(request.shape)}. "
                    "To be given a tensor to fill, name its first argument `tensor`."
                )
                raise
        return self._checked(result, request)

    def _checked(self, result: object, request: Request) -> Tensor:
        who = f"initializer {self!r}"
        if isinstance(result, Tensor):
            # The function may hand out one tensor every time, and weights must not share it.
            values = result.detach().clone()
        elif isinstance(result, np.ndarray | np.generic | list | tuple | int | float):
            values = torch.from_numpy(np.array(result, order="C"))
        else:
            hint = "; call it first" if callable(result) else ""
            raise TypeError(f"{who}: expected it to return a tensor, got {result!r}{hint}")
        if values.shape != request.shape:
            wanted, got = format_shape(request.shape), format_shape(values.shape)
            raise ShapeError(f"expected it to return shape {wanted}, got {got}", who=who)
        return values


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return signature_of(function).parameters
    except ValueError:  # Functions written in C, such as `torch.randn`, have no signature.
        return {}


@contextlib.contextmanager
def _globals_seeded_from(generator: torch.Generator | None) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's global generators for a while, then restore them."""
    if generator is None:
        yield
        return
    device = generator.device
    seed = int(torch.randint(2**63 - 1, (), generator=generator, device=device))
    accelerators = [] if device.type == "cpu" else [device]
    with contextlib.ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(accelerators, device_type=device.type))
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        if accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
