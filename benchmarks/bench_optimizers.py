"""Making `as_optimizer`, and one step of it, against torch.optim and torchopt."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ranvier import optimizers

from .harness import Comparison

Shapes = Sequence[tuple[int, ...]]
Factory = Callable[[list[nn.Parameter]], Any]

LARGE = [(128, 128)] * 200
SMALL = [(64, 64), (64,)] * 3


def stepping(make: Factory, shapes: Shapes, device: torch.device) -> tuple[Any, list[nn.Parameter]]:
    """An optimizer over seeded parameters and gradients, three steps in."""
    generator = torch.Generator().manual_seed(0)
    params = []
    for shape in shapes:
        param = nn.Parameter(torch.randn(shape, generator=generator).to(device))
        param.grad = torch.randn(shape, generator=generator).to(device)
        params.append(param)
    step = make(params).step
    for _ in range(3):
        step()
    return step, params


def torchopt_adamw(params: list[nn.Parameter]) -> Any:
    import torchopt

    return torchopt.AdamW(params, 1e-3, weight_decay=0.01)


def comparisons(device: torch.device) -> Iterator[Comparison]:
    ours = partial(optimizers.as_optimizer, optimizers.adamw(1e-3, weight_decay=0.01))
    default = partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.01)
    fused = partial(default, fused=True)
    cases: list[tuple[str, Shapes, str, Factory, float | None]] = [
        ("AdamW step, 200 x (128, 128)", LARGE, "torch.optim.AdamW", default, 2.5),
        ("AdamW step, 200 x (128, 128)", LARGE, "AdamW(fused=True)", fused, 0.91),
        ("AdamW step, 200 x (128, 128)", LARGE, "torchopt", torchopt_adamw, 4.0),
        ("AdamW step, small MLP", SMALL, "torch.optim.AdamW", default, None),
        ("AdamW step, small MLP", SMALL, "AdamW(fused=True)", fused, None),
    ]
    for work, shapes, peer, make, target in cases:
        our_step, our_params = stepping(ours, shapes, device)
        their_step, their_params = stepping(make, shapes, device)
        torch.testing.assert_close(our_params, their_params)
        yield Comparison(work, peer, our_step, their_step, target)

    groups = [[nn.Parameter(torch.ones(2, device=device))] for _ in range(1000)]

    def making(make: Callable[[Any], Any]) -> Any:
        return make([{"params": params} for params in groups])

    assert len(making(ours).param_groups) == len(making(default).param_groups)
    yield Comparison(
        "Make AdamW with 1,000 parameter groups",
        "torch.optim.AdamW",
        lambda: making(ours),
        lambda: making(default),
        target=0.5,
    )
