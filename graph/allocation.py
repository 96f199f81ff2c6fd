"""Allocates and initializes the weights that layers have declared."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from ..shapes.eager import is_sharded
from ..shapes.errors import format_dtype
from ..shapes.torch_internals import swappable
from .layer import Layer, Module
from .weight import Weight


def allocate(
    module: nn.Module, *, seed: int | None, device: Any, dtype: torch.dtype | None
) -> torch.device:
    """Initialize the weights that are not allocated yet, and return their device.

    By default they take the device and dtype of the weights that are built already.
    """
    _check_seed(seed)
    new = [
        (path, layer, name)
        for path, layer, name in declared_weights(module)
        if name in layer._unallocated and getattr(layer, name).is_meta
    ]
    placeholders = {id(getattr(layer, name)) for _, layer, name in new}
    built = {path: p for path, p in module.named_parameters() if id(p) not in placeholders}
    floating = {path: p.dtype for path, p in built.items() if p.is_floating_point()}
    if dtype is not None:
        _check_dtype(dtype, floating)
    inherited = next(iter(floating.values()), torch.get_default_dtype())
    if device is None:
        device = next((p.device for p in built.values()), torch.get_default_device())

    for path, layer, name in new:
        weight, placeholder = layer._weights[name], getattr(layer, name)
        seen = placeholder.dtype  # the dtype of the layer's input
        chosen = weight.dtype or dtype or (inherited if seen == torch.get_default_dtype() else seen)
        replace_contents(placeholder, draw(weight, path, seed, torch.device(device), chosen))
        layer._unallocated.discard(name)
    return torch.device(device)


def initialize(module: Module, *, seed: int | None = None, device: Any = None) -> Module:
    """Reinitialize every weight of `module`, or if some are on the meta device, only those.

    Ties are kept. A plain torch module inside is reset by its `reset_parameters`. A parameter
    sharded by FSDP is initialized in full, one at a time, and this process keeps its shard.

    Args:
        seed: With it, values depend only on the seed and each weight's path.
        device: By default a weight stays where it is, and a meta one goes to the default device.

    Examples:
        >>> model = rv.Sequential("batch 4", L.Dense(2), device="meta")
        >>> rv.initialize(model, seed=0).dense_0.weight.device
        device(type='cpu')
    """
    _check_seed(seed)
    declared = {id(getattr(m, name)): (path, m, name) for path, m, name in declared_weights(module)}
    tensors = [*module.parameters(), *module.buffers()]
    wanted = {id(tensor) for tensor in [t for t in tensors if t.is_meta] or tensors}
    resets = _reset_methods(module, wanted - set(declared))
    declared = {key: weight for key, weight in declared.items() if key in wanted}

    def place(tensor: torch.Tensor) -> torch.device:
        if device is not None:
            return torch.device(device)
        return torch.get_default_device() if tensor.is_meta else tensor.device

    for path, layer, name in declared.values():
        old = getattr(layer, name)
        replace_contents(old, draw(layer._weights[name], path, seed, place(old), old.dtype))
        layer._unallocated.discard(name)
    with swappable(module):
        for tensor in tensors:
            if id(tensor) not in declared and tensor.device != place(tensor):
                move = torch.empty_like if tensor.is_meta else torch.Tensor.to
                replace_contents(tensor, move(tensor.detach(), device=place(tensor)))
    for path, reset in resets:
        with _seeded(seed, path), torch.no_grad(), _unsharded(reset.__self__):
            reset()
    return module


def declared_weights(module: nn.Module) -> Iterator[tuple[str, Layer, str]]:
    """The path, owner and name of each `Weight`. A tied one comes once, under its first path."""
    seen = set()
    for prefix, layer in module.named_modules():
        if isinstance(layer, Layer):
            for name in layer._weights:
                tensor = layer._parameters.get(name, layer._buffers.get(name))
                if tensor is not None and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield f"{prefix}.{name}".lstrip("."), layer, name


def _reset_methods(root: nn.Module, wanted: set[int]) -> list[tuple[str, Any]]:
    """The `reset_parameters` methods for `wanted`, children first. Raises if one is missing."""
    resets = []
    for path, module in root.named_modules():
        where = path or type(module).__name__
        if isinstance(module, Layer) and not module._declared:
            raise ValueError(f"{where} has not seen an input yet; call rv.build first")
        reset = getattr(module, "reset_parameters", None) or getattr(
            module, "_reset_parameters", None
        )
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        to_reset = [
            name
            for name, tensor in own
            if id(tensor) in wanted and (tensor.is_meta or isinstance(tensor, nn.Parameter))
        ]
        if reset is not None:
            if not wanted.isdisjoint(map(id, chain(module.parameters(), module.buffers()))):
                resets.append((path, reset))
        elif to_reset:
            raise ValueError(
                f"cannot draw {where}.{to_reset[0]}: it is not an rv.Weight, and "
                f"{type(module).__name__} has no reset_parameters method"
            )
    return resets[::-1]


def draw(
    weight: Weight, path: str, seed: int | None, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    generator = None if seed is None else torch.Generator().manual_seed(seed_for(seed, path))
    return weight.init(
        weight.shape, dtype=dtype, device=device, generator=generator, fans=weight.fans
    )


def replace_contents(old: torch.Tensor, values: torch.Tensor) -> None:
    """Change a tensor's contents but not its identity, which its ties and optimizers rely on."""
    if is_sharded(old) and not is_sharded(values):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, old.device_mesh, old.placements, src_data_rank=None)  # type: ignore[attr-defined]
    if old.device == values.device and old.dtype == values.dtype:
        if not old.is_meta:
            old.detach().copy_(values)
        return
    new = nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values
    torch.utils.swap_tensors(old, new)


def seed_for(seed: int, path: str) -> int:
    return int.from_bytes(hashlib.blake2b(f"{seed}/{path}".encode(), digest_size=8).digest())


@contextmanager
def _seeded(seed: int | None, path: str) -> Iterator[None]:
    with torch.random.fork_rng(enabled=seed is not None):
        if seed is not None:
            torch.manual_seed(seed_for(seed, path))
        yield


@contextmanager
def _unsharded(module: nn.Module) -> Iterator[None]:
    """Swap FSDP's shards for full tensors. Otherwise every shard would get the same values."""
    tables: list[dict[str, Any]] = [part._parameters for part in module.modules()]
    shards = [(t, name, t[name]) for t in tables for name in t if is_sharded(t[name])]
    for table, name, shard in shards:
        table[name] = nn.Parameter(shard.full_tensor())
    yield
    for table, name, shard in shards:
        whole, table[name] = table[name], shard
        replace_contents(shard, whole.detach())


def _check_seed(seed: object) -> None:
    if seed is not None and not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an integer or None, not {seed!r}")


def _check_dtype(dtype: torch.dtype, built: dict[str, torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"a model's dtype must be a floating torch.dtype, not {dtype!r}")
    if built and dtype not in built.values():
        path, other = next(iter(built.items()))
        raise ValueError(
            f"dtype={format_dtype(dtype)} applies to new weights, but {path} is already built as "
            f"{format_dtype(other)}. Leave dtype out, and call .to({dtype}) on the model."
        )
