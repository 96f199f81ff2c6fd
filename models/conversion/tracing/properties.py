"""Answers what traced code asks about a tensor, other than its values."""

from __future__ import annotations

from typing import Any

import torch

from ....shapes.dims import Dim, product
from .sizes import PlainNumber, SizeLog
from .trace import Value

PROPERTIES = """
    shape size numel nelement len requires_grad repr format data_ptr grad grad_fn is_leaf
    dtype device ndim dim ndimension layout is_floating_point is_complex is_signed element_size
    itemsize is_cpu is_cuda is_mps is_xpu is_xla is_meta is_nested is_sparse is_quantized is_mkldnn
    is_contiguous is_inference is_conj get_device result_type names has_names
""".split()  # noqa: SIM905


def property_of(
    func: Any, name: str, args: list[Any], kwargs: Any, sizes: SizeLog, device: torch.device
) -> Any:
    """What `func`, one of `PROPERTIES`, gives for arguments with `Value`s in place of tensors."""
    value = args[0]
    match name:
        case "shape" | "size":
            shape = torch.Size([sizes.number(size) for size in value.shape])
            dim = next(iter((*args[1:], *kwargs.values())), None)
            return shape if dim is None else shape[dim]
        case "numel" | "nelement":
            return sizes.number(product(value.shape))
        case "len" if value.ndim:
            if isinstance(value.shape[0], Dim):
                fact = f"it uses {value.shape[0]} as a plain number, by taking a tensor's length"
                hint = "write x.shape[0], or give that axis a size in the pattern"
                raise PlainNumber(fact, hint, "__len__")
            return value.shape[0]
        case "requires_grad":
            return value.has_gradient
        case "repr" | "format":
            return repr(value)

    def empty(x: Value) -> torch.Tensor:
        return torch.empty((0,) * x.ndim, dtype=x.dtype, device=device)

    # The others read only a dtype, a rank or a device.
    return func(*[empty(x) if isinstance(x, Value) else x for x in args], **kwargs)
