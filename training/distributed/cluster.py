"""The process group that `torchrun` launched, and the collectives that training uses."""

from __future__ import annotations

import atexit
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist  # `import torch` has loaded it already.
from torch import Tensor

from ..data.batches import map_tensors


@dataclass(frozen=True)
class Cluster:
    """This process's device and rank, and the world size. A single process needs no group."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> Cluster:
        """Use the default process group, and start it if `torchrun` launched this process."""
        if not dist.is_available():
            return cls(device)
        if not dist.is_initialized():
            if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return cls(device)
            if device.type != "cpu":
                torch.accelerator.set_device_index(device)
            dist.init_process_group(dist.get_default_backend_for_device(device))
            # The group outlives the call, since a sharded model is of no use without it.
            atexit.register(_leave)
        return cls(device, dist.get_rank(), dist.get_world_size())

    def sum(self, values: Tensor) -> Tensor:
        """The sum of `values` over the processes."""
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def sum_numbers(self, numbers: list[float]) -> list[float]:
        """The sum of each number over the processes, in float64."""
        if self.size == 1:
            return numbers
        return self.sum(torch.tensor(numbers, dtype=torch.float64, device=self.device)).tolist()

    def any(self, flag: bool) -> bool:
        """True if `flag` is true in any process. It is also a barrier."""
        return self.sum_numbers([flag])[0] > 0

    def any_of_each(self, flags: list[bool]) -> list[bool]:
        """`any` for each flag. A process in which all are true does not wait for the others."""
        if not all(flags):
            return [count > 0 for count in self.sum_numbers(list(flags))]
        self.sum(torch.ones(len(flags), dtype=torch.float64, device=self.device))
        return flags

    def gather(self, tree: Any) -> list[Any]:
        """Every process's `tree`, a container of tensors of any shapes, in the order of rank."""
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, map_tensors(tree, Tensor.cpu))
        return [map_tensors(each, lambda x: x.to(self.device)) for each in gathered]

    def first(self, number: int) -> int:
        """Rank 0's `number`, which is below 2**53."""
        return int(self.sum_numbers([number if self.rank == 0 else 0])[0])

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's."""
        for tensor in tensors if self.size > 1 else ():
            received = tensor.detach().to(self.device).contiguous()
            dist.broadcast(received, 0)
            tensor.detach().copy_(received)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
