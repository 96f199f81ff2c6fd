"""Each layer against its torch.nn counterpart, forward and backward.

A layer is called by itself, so it checks shapes at every call and keeps the input's layout. Where
torch.nn has no such module, the peer is the torch code that one would write.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import ranvier as rv
from ranvier import functional as F, layers as L

from .harness import Comparison

# The layer, its peer, and a shape for each argument or, in a list, for each tensor of one.
Row = tuple[rv.Layer, nn.Module, Sequence[Any]]

SIGNAL, IMAGE, VOLUME = (16, 64, 1024), (16, 64, 32, 32), (4, 16, 16, 32, 32)
TOKENS = (16, 128, 512)

ACTIVATIONS = {
    "celu": nn.CELU(),
    "elu": nn.ELU(),
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "hard_sigmoid": nn.Hardsigmoid(),
    "hard_silu": nn.Hardswish(),
    "hard_tanh": nn.Hardtanh(),
    "leaky_relu": nn.LeakyReLU(),
    "log_sigmoid": nn.LogSigmoid(),
    "log_softmax": nn.LogSoftmax(-1),
    "mish": nn.Mish(),
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(),
    "selu": nn.SELU(),
    "sigmoid": nn.Sigmoid(),
    "silu": nn.SiLU(),
    "softmax": nn.Softmax(-1),
    "softplus": nn.Softplus(),
    "softsign": nn.Softsign(),
    "tanh": nn.Tanh(),
}


class Handwritten(nn.Module):
    """A function of the arguments and then of `parts`, which are modules or parameters."""

    def __init__(self, function: Callable[..., Any], *parts: Any) -> None:
        super().__init__()
        self.function, self.parts = function, parts
        for index, part in enumerate(parts):
            setattr(self, str(index), part)

    def forward(self, *args: Any) -> Any:
        return self.function(*args, *self.parts)


def linear() -> Iterator[Row]:
    yield L.Dense(512), nn.Linear(512, 512), [TOKENS]
    yield L.Bilinear(32), nn.Bilinear(128, 128, 32), [(256, 128), (256, 128)]
    yield L.Bias(), Handwritten(torch.add, nn.Parameter(torch.randn(512))), [TOKENS]
    table = nn.Parameter(torch.randn(TOKENS[1:]))
    yield L.Parameter(TOKENS[1:]), Handwritten(lambda x, p: p.expand_as(x), table), [TOKENS]
    yield L.Embedding(8192, 512), nn.Embedding(8192, 512), [torch.randint(8192, TOKENS[:2])]
    yield L.TiedHead(L.Embedding(2048, 512)), nn.Linear(512, 2048, bias=False), [(4, 128, 512)]


def convolutions() -> Iterator[Row]:
    yield L.Conv(64, 3, padding="same"), nn.Conv1d(64, 64, 3, padding=1), [SIGNAL]
    yield L.Conv(64, 3, padding="same"), nn.Conv2d(64, 64, 3, padding=1), [IMAGE]
    yield L.Conv(16, 3, padding="same"), nn.Conv3d(16, 16, 3, padding=1), [VOLUME]
    yield (
        L.ConvTranspose(32, 4, stride=2, padding="same"),
        nn.ConvTranspose2d(64, 32, 4, 2, 1),
        [IMAGE],
    )
    depthwise = partial(nn.Conv2d, 64, 64, 3, padding=1, groups=64)
    yield L.DepthwiseConv(3, padding="same"), depthwise(), [IMAGE]
    separable = nn.Sequential(depthwise(bias=False), nn.Conv2d(64, 128, 1))
    yield L.SeparableConv(128, 3, padding="same"), separable, [IMAGE]


def pools() -> Iterator[Row]:
    yield L.MaxPool(3, stride=2, padding=1), nn.MaxPool2d(3, 2, 1), [IMAGE]
    yield L.AvgPool(2), nn.AvgPool2d(2), [IMAGE]
    yield L.LpPool(2), nn.LPPool2d(2, 2), [IMAGE]
    yield L.AdaptiveMaxPool(7), nn.AdaptiveMaxPool2d(7), [IMAGE]
    yield L.AdaptiveAvgPool(7), nn.AdaptiveAvgPool2d(7), [IMAGE]
    yield L.AdaptiveLpPool(8), nn.LPPool2d(2, 4), [IMAGE]
    yield L.GlobalMaxPool(keepdim=True), nn.AdaptiveMaxPool2d(1), [IMAGE]
    yield L.GlobalAvgPool(keepdim=True), nn.AdaptiveAvgPool2d(1), [IMAGE]
    yield L.GlobalLpPool(keepdim=True), nn.LPPool2d(2, 32), [IMAGE]
    blur = nn.Conv2d(64, 64, 3, 2, 1, groups=64, bias=False, padding_mode="reflect")
    taps = torch.tensor([0.25, 0.5, 0.25])
    blur.requires_grad_(False).weight.copy_(taps.outer(taps))
    yield L.BlurPool(), blur, [IMAGE]


def norms_and_dropouts() -> Iterator[Row]:
    yield L.BatchNorm(), nn.BatchNorm2d(64), [IMAGE]
    yield L.LayerNorm(), nn.LayerNorm(512), [TOKENS]
    yield L.RMSNorm(), nn.RMSNorm(512), [TOKENS]
    yield L.GroupNorm(8), nn.GroupNorm(8, 64), [IMAGE]
    yield L.InstanceNorm(affine=True), nn.InstanceNorm2d(64, affine=True), [IMAGE]
    yield L.Dropout(0.1), nn.Dropout(0.1), [TOKENS]
    yield L.AlphaDropout(0.1), nn.AlphaDropout(0.1), [TOKENS]
    yield L.SpatialDropout(0.1), nn.Dropout2d(0.1), [IMAGE]
    yield L.FeatureAlphaDropout(0.1), nn.FeatureAlphaDropout(0.1), [IMAGE]
    yield (
        L.DropPath(0.1),
        Handwritten(lambda x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.9).div_(0.9)),
        [TOKENS],
    )


def shapes() -> Iterator[Row]:
    yield L.Pad(2, mode="reflect"), nn.ReflectionPad2d(2), [IMAGE]
    yield L.Resize(scale=2, mode="linear"), nn.Upsample(scale_factor=2, mode="bilinear"), [IMAGE]
    shuffle = L.Rearrange("b (c p q) h w -> b c (h p) (w q)", p=2, q=2)
    yield shuffle, nn.PixelShuffle(2), [IMAGE]
    yield L.Concatenate(1), Handwritten(partial(torch.cat, dim=1)), [[IMAGE, IMAGE]]
    yield L.Stack(1), Handwritten(partial(torch.stack, dim=1)), [[IMAGE, IMAGE]]


def views() -> Iterator[Row]:
    """No target: these move no data at any size, so the ratio shows only the shape check."""
    yield L.Split(2, -1), Handwritten(partial(torch.chunk, chunks=2, dim=-1)), [TOKENS]
    yield L.Flatten(), nn.Flatten(), [IMAGE]
    yield L.Reshape((128, 8, 64)), nn.Unflatten(-1, (8, 64)), [TOKENS]
    yield L.Permute((0, 2, 1)), Handwritten(lambda x: x.permute(0, 2, 1)), [TOKENS]
    yield L.Squeeze(1), Handwritten(lambda x: x.squeeze(1)), [(16, 1, 256, 256)]


def combinators() -> Iterator[Row]:
    yield L.Add(), Handwritten(lambda xs: xs[0] + xs[1]), [[IMAGE, IMAGE]]
    yield L.Subtract(), Handwritten(lambda xs: xs[0] - xs[1]), [[IMAGE, IMAGE]]
    yield L.Multiply(), Handwritten(lambda xs: xs[0] * xs[1]), [[IMAGE, IMAGE]]
    yield L.Lambda(torch.sin), Handwritten(torch.sin), [TOKENS]
    ours, theirs = partial(L.Dense, 512), partial(nn.Linear, 512, 512)
    yield L.Chain(ours(), ours()), nn.Sequential(theirs(), theirs()), [TOKENS]
    yield L.Residual(ours()), Handwritten(lambda x, f: x + f(x), theirs()), [TOKENS]
    yield (
        L.Parallel(ours(), ours()),
        Handwritten(lambda x, f, g: (f(x), g(x)), theirs(), theirs()),
        [TOKENS],
    )
    choice = Handwritten(lambda flag, x, f, g: f(x) if flag else g(x), theirs(), theirs())
    yield L.Cond(ours(), ours()), choice, [torch.tensor(True), TOKENS]


def activations() -> Iterator[Row]:
    yield L.PReLU(channels="first"), nn.PReLU(64), [IMAGE]
    yield L.Activation("exp"), Handwritten(torch.exp), [TOKENS]
    for name, peer in ACTIVATIONS.items():
        yield L.Activation(name), peer, [TOKENS]


def argument(given: Any, device: torch.device) -> Any:
    if isinstance(given, list):
        return [argument(shape, device) for shape in given]
    if isinstance(given, Tensor):
        return given.to(device)
    return torch.randn(given, device=device, requires_grad=True)


def tensors(tree: Any) -> list[Tensor]:
    return list(F.deep_flatten(tree)[0].values())


def stepping(module: nn.Module, args: list[Any]) -> Callable[[], Any]:
    """A forward and a backward pass, which return the outputs and the gradients."""
    wanted = [x for x in (*tensors(args), *module.parameters()) if x.requires_grad]
    torch.manual_seed(0)
    upstream = [torch.randn(y.shape, device=y.device) for y in tensors(module(*args))]

    def step() -> Any:
        outputs = module(*args)
        return outputs, torch.autograd.grad(outputs, wanted, upstream, allow_unused=True)

    return step


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for family in (
        linear,
        convolutions,
        pools,
        norms_and_dropouts,
        shapes,
        views,
        combinators,
        activations,
    ):
        for layer, peer, given in family():
            args = [argument(each, device) for each in given]
            rv.build(layer, *args, device=device)
            learned = [p for p in peer.to(device).parameters() if p.requires_grad]
            for ours, theirs in zip(layer.parameters(), learned, strict=True):
                ours.detach().copy_(theirs)
            steps = [stepping(module, args) for module in (layer, peer)]
            results = []
            for step in steps:
                torch.manual_seed(0)
                results.append(step())
            torch.testing.assert_close(results[0], results[1], atol=1e-3, rtol=1e-3)
            work = (
                f"{type(layer).__name__}({layer.extra_repr()}) on {tuple(tensors(args)[-1].shape)}"
            )
            name = "torch" if isinstance(peer, Handwritten) else f"nn.{type(peer).__name__}"
            yield Comparison(work, name, steps[0], steps[1], None if family is views else 0.95)
