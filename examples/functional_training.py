"""Train a classifier with pure functions: `F.value_and_grad` and a gradient transformation."""

from typing import Any

import torch
from torch import Tensor

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers

Params = dict[str, Tensor]


def rings(count: int) -> tuple[Tensor, Tensor]:
    """Points on three noisy rings, and the ring that each belongs to."""
    labels = torch.randint(3, (count,))
    directions = F.l2_normalize(torch.randn(count, 2))
    return directions * (labels[:, None] + 1) + 0.1 * torch.randn(count, 2), labels


def main(steps: int = 150) -> float:
    torch.manual_seed(0)
    model = rv.Sequential("batch 2", L.Dense(32, activation="relu"), L.Dense(3))
    params, apply = F.as_function(model)
    optimizer = optimizers.chain(optimizers.clip_by_global_norm(1.0), optimizers.adam(3e-2))

    def loss(params: Params, points: Tensor, labels: Tensor) -> Tensor:
        return torch.nn.functional.cross_entropy(apply(params, points), labels)

    def step(params: Params, state: Any, *batch: Tensor) -> tuple[Params, Any, Tensor]:
        value, gradients = F.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state, params)
        return optimizers.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for count in range(1, steps + 1):
        params, state, value = step(params, state, *rings(64))
        if count % 50 == 0:
            print(f"step {count}: loss {value:.3f}")

    model.load_state_dict(params)  # The model itself has not changed until now.
    points, labels = rings(1000)
    accuracy = (model(points).argmax(-1) == labels).float().mean().item()
    print(f"accuracy on new points: {accuracy:.1%}")
    return float(accuracy)


if __name__ == "__main__":
    main()
