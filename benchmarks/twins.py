"""The benchmark's models as one would write them with torch.nn."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

import ranvier as rv


def small_cnn(widths: Sequence[int] = (1, 32, 64), side: int = 28) -> nn.Sequential:
    """As it stands, the twin of `examples.fashion_mnist.compose`."""

    def block(inputs: int, filters: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, filters, 3, padding=1)
        return [convolution, nn.BatchNorm2d(filters), nn.ReLU(), nn.MaxPool2d(2)]

    features = widths[-1] * (side >> (len(widths) - 1)) ** 2
    head = [nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 10)]
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in block(*pair)), *head)


def mlp(depth: int = 8, width: int = 64) -> nn.Sequential:
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(width, width), nn.ReLU())))


def _conv_norm(inputs: int, filters: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, filters, kernel, stride, kernel // 2, bias=False)
    return [convolution, nn.BatchNorm2d(filters)]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, stride: int) -> None:
        super().__init__()
        relu = nn.ReLU(inplace=True)
        if outputs == width:
            body = [*_conv_norm(inputs, width, 3, stride), relu, *_conv_norm(width, width, 3)]
        else:
            body = [*_conv_norm(inputs, width, 1), relu, *_conv_norm(width, width, 3, stride)]
            body += [relu, *_conv_norm(width, outputs, 1)]
        self.body = nn.Sequential(*body)
        projects = stride > 1 or inputs != outputs
        self.shortcut = nn.Sequential(*(_conv_norm(inputs, outputs, 1, stride) if projects else ()))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


def resnet(
    depths: Sequence[int] = (3, 4, 6, 3), *, bottleneck: bool = True, classes: int = 1000
) -> nn.Sequential:
    """ResNet-50 as it stands, or ResNet-18 with `(2, 2, 2, 2)` and no bottleneck."""
    layers = [*_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        outputs = 4 * width if bottleneck else width
        for index in range(depth):
            layers.append(ResidualBlock(inputs, width, outputs, 2 if stage and not index else 1))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes))


class GPT(nn.Module):
    """A decoder of torch's own blocks or, if `tuned`, of blocks written by hand around SDPA."""

    def __init__(
        self, vocabulary: int, length: int, width: int, depth: int, heads: int, *, tuned: bool
    ) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        block = _TunedBlock if tuned else nn.TransformerEncoderLayer
        self.blocks = nn.ModuleList(
            block(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        self.register_buffer("mask", mask, persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens) + self.positions.weight
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


class _TunedBlock(nn.TransformerEncoderLayer):
    """The same weights, without the layer's checks and its time-first copies."""

    def forward(self, x: Tensor, *_: object, **__: object) -> Tensor:
        attention = self.self_attn
        joined = nn.functional.linear(
            self.norm1(x), attention.in_proj_weight, attention.in_proj_bias
        )
        parts = (part.unflatten(2, (attention.num_heads, -1)) for part in joined.chunk(3, 2))
        mixed = nn.functional.scaled_dot_product_attention(
            *(part.transpose(1, 2) for part in parts), is_causal=True
        )
        x = x + attention.out_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.linear2(nn.functional.gelu(self.linear1(self.norm2(x))))


class Recurrent(nn.Module):
    """A two-layer LSTM language model."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.words(tokens))[0])


@torch.no_grad()
def copy_weights(source: nn.Module, target: nn.Module) -> None:
    """Copy between two models that hold the same tensors in the same order."""
    for ours, theirs in zip(
        source.state_dict().values(), target.state_dict().values(), strict=True
    ):
        rv.assert_equal_shape(ours, theirs)
        theirs.copy_(ours)
