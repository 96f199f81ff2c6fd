"""Separate states for the global random generators, so that a run depends only on its seed."""

from __future__ import annotations

import hashlib
import itertools
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# The streams that are in use by all the threads, innermost last.
_entered: list[RandomStream] = []
_lock = threading.Lock()


def derive(*parts: int | str) -> int:
    """A 32-bit seed that depends on all of `parts`, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little")


class RandomStream:
    """Inside `with`, torch, NumPy and Python draw from this stream. Outside, they are as they were.

    Args:
        seed: Where the stream starts.
        device: An accelerator whose generator is swapped too.
        own: A user's generator that is swapped too, and the seed that it starts from.
    """

    def __init__(
        self,
        seed: int,
        device: torch.device | None = None,
        own: tuple[torch.Generator, int] | None = None,
    ) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        self._own = None if own is None else own[0]
        # NumPy's global bit generator may be of another class, so it is swapped too.
        self._bits: np.random.BitGenerator = np.random.MT19937(0)
        # All three are Mersenne Twisters: one seed would give them the same numbers.
        self._idle: dict[str, Any] = {
            "torch": _start(derive(seed, "torch"), "cpu"),
            "numpy": np.random.RandomState(derive(seed, "numpy")).get_state(legacy=False),
            "python": random.Random(derive(seed, "python")).getstate(),
        }
        if self._device is not None:
            self._idle[self._device.type] = _start(derive(seed, "device"), self._device)
        if own is not None:
            self._idle["own"] = _start(own[1], own[0].device)

    def __enter__(self) -> RandomStream:
        with _lock:
            self._swap()
            _entered.append(self)
        return self

    def __exit__(self, *error: object) -> None:
        with _lock:
            # Another thread may have entered a stream since, which holds this one's state.
            later = _entered[_entered.index(self) + 1 :]
            for stream in (*reversed(later), self, *later):
                stream._swap()
            _entered.remove(self)

    def state_dict(self) -> dict[str, Any]:
        """The state of the generators that are now in use."""
        state = {
            "torch": torch.get_rng_state(),
            "numpy": np.random.get_state(legacy=False),
            "python": random.getstate(),
        }
        if device := self._device:
            state[device.type] = torch.get_device_module(device).get_rng_state(device)
        if self._own is not None:
            state["own"] = self._own.get_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        np.random.set_state(state["numpy"])
        random.setstate(state["python"])
        if (device := self._device) and device.type in state:
            torch.get_device_module(device).set_rng_state(state[device.type], device)
        if self._own is not None:
            self._own.set_state(state["own"])

    def _swap(self) -> None:
        active = self.state_dict(), np.random.mtrand.get_bit_generator()
        np.random.mtrand.set_bit_generator(self._bits)
        self.load_state_dict(self._idle)
        self._idle, self._bits = active


def isolated(
    items: Iterable[T], context: AbstractContextManager[Any], *, chunk: int = 1
) -> Iterator[T]:
    """Fetch each item inside `context`, such as a `RandomStream`, and yield it outside."""
    with context:
        iterator = iter(items)
    while True:
        with context:
            ready = list(itertools.islice(iterator, chunk))
        if not ready:
            return
        yield from ready


def _start(seed: int, device: torch.device | str) -> torch.Tensor:
    return torch.Generator(device).manual_seed(seed).get_state()
