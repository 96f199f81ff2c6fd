"""A sparse mixture of experts: each token runs through only the experts that a router picks for it.

How many tokens an expert gets depends on their values, so that size has a name of its own.
Run `python -m examples.mixture_of_experts` to see those names, and to train the model.
"""

from typing import Any

import torch

import ranvier as rv
from ranvier import layers as L


def mixture_of_experts(
    width: int = 16, hidden: int = 32, experts: int = 4, chosen: int = 2, **options: Any
) -> rv.Model:
    """`(batch, seq, width)` gives the same shape, and a loss that is 1 when the load is even."""
    x = rv.Input(f"batch seq {width}", name="x")
    tokens = x.flatten(0, 1)
    scores = L.Dense(experts, bias=False, name="router")(tokens)
    best, choices = scores.topk(chosen)
    gates = best.softmax(-1)

    mixed, loads = torch.zeros_like(tokens), []
    for index in range(experts):
        rows, ranks = torch.where(choices == index)
        update = L.FeedForward(hidden, name=f"expert_{index}")(tokens[rows])
        mixed = mixed.index_add(0, rows, update * gates[rows, ranks, None])
        loads.append(rows.shape[0] / choices.numel())

    shares = scores.softmax(-1).mean(0).unbind()
    balance = experts * sum(load * share for load, share in zip(loads, shares, strict=True))
    return rv.Model(x, {"output": mixed.reshape_as(x), "balance": balance}, **options)


def main(steps: int = 200) -> list[float]:
    """Fit a function that is another linear map on each side of a plane. Returns the errors."""
    model = mixture_of_experts(seed=0)
    print(rv.summary(model, depth=1))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    generator, errors = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        x = torch.randn(8, 32, 16, generator=generator)
        result = model(x)
        error = (result["output"] - torch.where(x[..., :1] > 0, x, x.flip(-1))).square().mean()
        optimizer.zero_grad()
        (error + 0.01 * result["balance"]).backward()
        optimizer.step()
        errors.append(error.item())
    print(f"mean squared error: {errors[0]:.2f} at first, {errors[-1]:.2f} after {steps} steps")
    return errors


if __name__ == "__main__":
    main()
