"""The models that training is measured on, each with a torch.nn twin of equal weights."""

import copy
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

import ranvier as rv
from examples import fashion_mnist, resnet
from ranvier import layers as L, optimizers

from . import twins
from .harness import Work

VOCABULARY, LENGTH, WIDTH, HEADS = 2048, 128, 256, 4
RATE, DECAY = 1e-4, 1e-2


@dataclass
class Workload:
    """`tuned` is the twin after an expert's changes: channels-last, or attention by hand."""

    name: str
    ours: rv.Model
    default: nn.Module
    tuned: nn.Module
    x: Tensor
    y: Tensor

    def loss(self, model: Callable[[Tensor], Tensor]) -> Tensor:
        return nn.functional.cross_entropy(model(self.x).flatten(0, -2), self.y.flatten())

    def step(self, model: nn.Module, *, fused: bool = False, compiled: bool = False) -> Work:
        """A training step on a copy of `model`. Ranvier's uses Ranvier's AdamW."""
        model = copy.deepcopy(model)
        if isinstance(model, rv.Model):
            optimizer = optimizers.as_optimizer(optimizers.adamw(RATE, weight_decay=DECAY), model)
        else:
            optimizer = torch.optim.AdamW(
                model.parameters(), RATE, weight_decay=DECAY, fused=fused or None
            )
        # The twins share their class, so the compiler would take the second one's sizes as dynamic.
        forward = torch.compile(model, dynamic=False) if compiled else model

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = self.loss(forward)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step


def agreeing(ours: Work, theirs: Work) -> tuple[Work, Work]:
    """Check that two training steps give the same losses, before and after an update."""
    for _ in range(2):
        torch.testing.assert_close(float(ours()), float(theirs()), atol=0, rtol=2e-3)
    return ours, theirs


def workloads(device: torch.device, *makers: Callable[[], Workload]) -> Iterator[Workload]:
    for make in makers or (small_cnn, resnet18, _gpt, _lstm):
        torch.manual_seed(0)
        with device:
            workload = make()
        yield workload


def _vision(name: str, ours: rv.Model, twin: nn.Module, x: Tensor) -> Workload:
    twins.copy_weights(twin, ours)
    tuned = copy.deepcopy(twin).to(memory_format=torch.channels_last)
    return Workload(name, ours, twin, tuned, x, torch.randint(10, x.shape[:1]))


def small_cnn() -> Workload:
    x = torch.rand(128, 1, 28, 28)
    return _vision("Small CNN", fashion_mnist.compose(), twins.small_cnn(), x)


def wide_cnn() -> Workload:
    def block(filters: int) -> list[rv.Layer]:
        return [L.Conv(filters, 3, padding=1), L.BatchNorm(), L.Activation("relu"), L.MaxPool(2)]

    head = L.Flatten(), L.Dense(128, activation="relu"), L.Dense(10)
    ours = rv.Sequential("batch 3 32 32", *block(64), *block(128), *block(256), *head)
    twin = twins.small_cnn((3, 64, 128, 256), 32)
    return _vision("Wide CNN", ours, twin, torch.rand(64, 3, 32, 32))


def deep_cnn() -> Workload:
    """Narrow pairs of convolutions, so that batch norm is a larger share of the work."""
    ours: list[rv.Layer] = []
    twin: list[nn.Module] = []
    for index, (before, after) in enumerate(pairwise((3, 32, 32, 64, 64, 128, 128))):
        ours += [L.Conv(after, 3, padding=1, bias=False), L.BatchNorm(), L.Activation("relu")]
        twin += [nn.Conv2d(before, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        if index % 2:
            ours.append(L.MaxPool(2))
            twin.append(nn.MaxPool2d(2))
    model = rv.Sequential("batch 3 32 32", *ours, L.Flatten(), L.Dense(10))
    default = nn.Sequential(*twin, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return _vision("Deep CNN", model, default, torch.rand(32, 3, 32, 32))


def resnet50() -> Workload:
    return _vision("ResNet-50", resnet.resnet(), twins.resnet(), torch.randn(8, 3, 224, 224))


def resnet18() -> Workload:
    ours, twin = (make((2, 2, 2, 2), bottleneck=False) for make in (resnet.resnet, twins.resnet))
    return _vision("ResNet-18", ours, twin, torch.randn(8, 3, 224, 224))


def _gpt() -> Workload:
    def block(index: int) -> rv.Layer:
        parts = L.MultiHeadAttention(HEADS, causal=True), L.FeedForward(4 * WIDTH)
        return L.TransformerBlock(*parts, name=f"blocks_{index}")

    ours = rv.Sequential(
        "batch seq: int64",
        L.Embedding(VOCABULARY, WIDTH, name="words"),
        L.LearnedPositions(LENGTH, name="positions"),
        *map(block, range(4)),
        L.LayerNorm(name="norm"),
        L.Dense(VOCABULARY, name="head"),
    )
    twin, tuned = (twins.GPT(VOCABULARY, LENGTH, WIDTH, 4, HEADS, tuned=t) for t in (False, True))
    tuned.load_state_dict(twin.state_dict())
    rv.load_weights(ours, twin.state_dict(), convert=_from_torch_blocks)
    return Workload("4-layer GPT", ours, twin, tuned, *torch.randint(VOCABULARY, (2, 8, LENGTH)))


def _from_torch_blocks(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renames = {
        r"blocks\.": "blocks_",
        "self_attn": "attention",
        "linear1": "feed_forward.up_proj",
        "linear2": "feed_forward.down_proj",
        "norm1": "attention_norm",
        "norm2": "feed_forward_norm",
    }
    converted = {}
    for key, tensor in weights.items():
        for old, new in renames.items():
            key = re.sub(old, new, key)
        if "in_proj_" in key:
            keys = (key.replace("in_proj_", f"{letter}_proj.") for letter in "qkv")
            converted.update(zip(keys, tensor.chunk(3), strict=True))
        else:
            converted[key] = tensor
    return converted


def _lstm() -> Workload:
    layers = L.Embedding(VOCABULARY, WIDTH), L.LSTM(WIDTH), L.LSTM(WIDTH), L.Dense(VOCABULARY)
    ours, twin = rv.Sequential("batch seq: int64", *layers), twins.Recurrent(VOCABULARY, WIDTH)
    twins.copy_weights(twin, ours)
    return Workload("2-layer LSTM", ours, twin, twin, *torch.randint(VOCABULARY, (2, 32, 64)))
