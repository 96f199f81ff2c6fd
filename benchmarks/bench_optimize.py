"""Inference after `rv.optimize` and `rv.quantize`, against default torch.nn."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

import ranvier as rv
from examples import fashion_mnist, resnet
from ranvier import layers as L

from . import twins
from .harness import Comparison


def comparisons(device: torch.device) -> Iterator[Comparison]:
    def compare(
        work: str, model: nn.Module, twin: nn.Module, x: Tensor, target: float | None, error: float
    ) -> Comparison:
        model, twin, x = model.to(device), twin.to(device).eval(), x.to(device)
        assert (model(x) - twin(x)).norm() <= error * twin(x).norm()
        return Comparison(work, "torch.nn", lambda: model(x), lambda: twin(x), target)

    cases = [
        ("small CNN, batch 128", fashion_mnist.compose(), twins.small_cnn(), (128, 1, 28, 28), 2.5),
        ("ResNet-50, batch 8", resnet.resnet(seed=0), twins.resnet(), (8, 3, 224, 224), 1.15),
        ("8x64 MLP, batch 1", _mlp(8, 64), twins.mlp(8, 64), (1, 64), 1.6),
        ("4x2048 MLP, batch 1", _mlp(4, 2048), twins.mlp(4, 2048), (1, 2048), None),
    ]
    # This holds across each `yield`, so that neither side pays to enter it at every call.
    with torch.no_grad():
        for work, model, twin, shape, target in cases:
            x = torch.randn(shape)
            model(x[:2])  # in train mode, so that there are statistics to fold
            twins.copy_weights(model, twin)
            fast = rv.optimize(model)
            yield compare(f"optimized: {work}", fast, twin, x, target, 1e-3)
            yield compare(f"optimized, int8: {work}", rv.quantize(fast), twin, x, None, 0.1)


def _mlp(depth: int, width: int) -> rv.Model:
    layers = [L.Dense(width, activation="relu", weight_init="he_normal") for _ in range(depth)]
    return rv.Sequential(("batch", width), *layers, seed=0)
