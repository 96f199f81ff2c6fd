"""The sum and the count behind torch's own losses, which exact means over batches need."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as nnf

from ...functional.losses.totals import Tally

_BY_CLASS = (nn.NLLLoss, nnf.nll_loss, nnf.cross_entropy)
_BY_ELEMENT = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(nnf.mse_loss, nnf.l1_loss, nnf.smooth_l1_loss, nnf.huber_loss),
    *(nnf.binary_cross_entropy, nnf.binary_cross_entropy_with_logits),
)


def torch_tally(loss: Callable[..., Any], value: Tensor, target: Any) -> Tally | None:
    """What `value` is made of, if `loss` is one of torch's: a module, a function or a partial."""
    kind: Any = type(loss) if isinstance(loss, nn.Module) else loss
    options: Mapping[str, Any] = {}
    if isinstance(loss, functools.partial):
        kind, options = loss.func, loss.keywords
    elif isinstance(loss, nn.Module):
        options = {**vars(loss), "weight": getattr(loss, "weight", None)}
    if getattr(kind, "__module__", None) not in (nnf.__name__, nn.MSELoss.__module__):
        return None

    value = value.detach().to(torch.promote_types(value.dtype, torch.float32))
    weight = options.get("weight")
    count: Tensor | int
    if options.get("reduction") == "sum":
        return Tally(value, None)
    if kind in _BY_CLASS and not target.is_floating_point():
        kept = target != options.get("ignore_index", -100)
        count = (kept if weight is None else weight[(target * kept).long()] * kept).sum()
    elif kind in _BY_ELEMENT:
        weighted = weight is not None and kind in (nnf.mse_loss, nnf.l1_loss)
        count = options["weight"].sum() if weighted else target.numel()
    else:
        return None
    return Tally(value * count, count)
