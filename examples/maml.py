"""MAML (Finn et al., 2017): learn weights from which one gradient step fits a new sine wave."""

import math

import torch
from torch import Tensor

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers

Params = dict[str, Tensor]
SHOTS = 10


def sine_waves(count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` waves, points to adapt on and as many again to be judged on."""
    amplitude, phase = 0.5 + 2 * torch.rand(count, 1, 1), math.tau * torch.rand(count, 1, 1)
    x = math.pi * (2 * torch.rand(count, 2 * SHOTS, 1) - 1)
    return x, amplitude * torch.sin(x + phase)


def main(steps: int = 500) -> tuple[float, float]:
    torch.manual_seed(0)
    model = rv.Sequential(
        "batch 1", L.Dense(32, activation="tanh"), L.Dense(32, activation="tanh"), L.Dense(1)
    )
    params, apply = F.as_function(model)

    def loss(params: Params, x: Tensor, y: Tensor) -> Tensor:
        return torch.nn.functional.mse_loss(apply(params, x), y)

    def adapted_loss(params: Params, x: Tensor, y: Tensor) -> Tensor:
        gradients = F.grad(loss)(params, x[:SHOTS], y[:SHOTS])
        adapted = F.deep_merge(params, gradients, lambda param, slope: param - 0.05 * slope)
        return loss(adapted, x[SHOTS:], y[SHOTS:])

    def meta_loss(params: Params, x: Tensor, y: Tensor) -> Tensor:
        losses: Tensor = torch.vmap(adapted_loss, in_dims=(None, 0, 0))(params, x, y)
        return losses.mean()

    unseen = sine_waves(200)
    before = meta_loss(params, *unseen).item()
    optimizer = optimizers.adam(1e-2)
    state = optimizer.init(params)
    for _ in range(steps):
        # This gradient runs through the inner one, so it holds second derivatives.
        updates, state = optimizer.update(F.grad(meta_loss)(params, *sine_waves(16)), state)
        params = optimizers.apply_updates(params, updates)

    after = meta_loss(params, *unseen).item()
    print(f"loss on new waves after one step: {before:.3f} at first, {after:.3f} once trained")
    return before, after


if __name__ == "__main__":
    main()
