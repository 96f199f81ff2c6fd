"""Small modules to convert, and a comparison with the original that shares no code with ours."""

import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F


class Net(nn.Module):
    """A module whose forward is `function(self, *inputs)`, with the given members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def results(module, inputs, training):
    """The outputs under one seed, and the gradients of the parameters and floating inputs."""
    inputs = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    module.train(training).zero_grad()
    torch.manual_seed(5)
    outputs = list(F.deep_flatten(module(*[x.clone() for x in inputs]))[0].values())
    losses = [y.sin().sum() for y in outputs if y.requires_grad]
    if losses:
        sum(losses).backward()
    tensors = dict(enumerate(inputs)) | dict(module.named_parameters())
    grads = {k: torch.zeros_like(x) if x.grad is None else x.grad for k, x in tensors.items()}
    return outputs, grads, dict(module.state_dict())


def assert_same(model, module, *inputs, modes=(False, True)):
    for training in modes:
        expected = results(module, inputs, training)
        assert_close(results(model, inputs, training), expected, atol=2e-5, rtol=1e-4)


def reloaded(model, folder, **options):
    rv.save(model, folder / "model.safetensors")
    return rv.load(folder / "model.safetensors", **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.relu, self.gain = nn.ReLU(inplace=True), nn.Parameter(torch.rand(4, 1, 1))

    def forward(self, x):
        y = self.norm(self.conv(x)) * self.gain
        y += x
        return self.relu(y)


class Classifier(nn.Module):
    """It has nested blocks, bare weights, buffers of both kinds, and parts that it never uses."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 1)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
        self.unused, self.spare = nn.Linear(2, 2), nn.Parameter(torch.ones(3))
        self.register_buffer("mean", torch.rand(3, 1, 1))
        self.register_buffer("scale", torch.rand(3, 1, 1), persistent=False)
        self.shift = torch.rand(4)

    def forward(self, image):
        x = self.stem((image - self.mean) * self.scale)
        for block in self.blocks:
            x = block(x)
        x = nn.functional.dropout(x.mean((2, 3)) + self.shift, 0.25, self.training)
        return self.head(x)
