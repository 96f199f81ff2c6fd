"""Counts, on the CPU, the calls that would make the host wait for an accelerator."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ranvier.training.objective import scalars

# These give a Python value, or a result whose shape depends on values.
WAITING = {"_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
WAITING |= {"_unique2", "unique_consecutive", "bincount", "repeat_interleave", "_ctc_loss"}


def tensors_in(*trees):
    return [x for x in tree_leaves(trees) if isinstance(x, Tensor) and x.layout is torch.strided]


class Operators(TorchDispatchMode):
    """Takes some tensors to be on the device, and all that is computed from them."""

    def __init__(self, tensors, reads):
        super().__init__()
        self.reads, self.storages = reads, set()
        self.place(tensors)

    def place(self, tensors):
        self.storages.update(x.untyped_storage() for x in tensors_in(tensors))

    def on_device(self, *trees):
        return any(x.untyped_storage() in self.storages for x in tensors_in(trees))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.on_device(args, kwargs):
            name = func.overloadpacket.__name__
            indices = tensors_in(args[1]) if name in ("index", "index_put", "index_put_") else ()
            if name in WAITING or any(index.dtype is torch.bool for index in indices):
                self.reads.append(name)
            aliases = [argument.alias_info for argument in func._schema.arguments]
            written = [x for x, info in zip(args, aliases, strict=False) if info and info.is_write]
            self.place([result, written])
        return result


class Functions(TorchFunctionMode):
    def __init__(self, operators):
        super().__init__()
        self.operators = operators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu):
            waits = self.operators.on_device(args)
        else:
            # A blocking copy from the host. Code that means the host says `device="cpu"`.
            made = func in (torch.tensor, torch.as_tensor) and not tensors_in(args[:1])
            waits = made and isinstance(kwargs.get("device"), torch.device)
        if waits:
            self.operators.reads.append(func.__name__)
        return func(*args, **kwargs)


@contextlib.contextmanager
def counting_reads(*tensors):
    """Yield a list, which gains a name for each read of what comes from `tensors`."""
    with Operators(tensors, []) as operators, Functions(operators):
        yield operators.reads


@contextlib.contextmanager
def reading(*, later):
    """Have `fit` take the CPU for an accelerator, or not."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scalars, "reads_later", lambda device: later)
        yield
