"""Habits of ordinary torch code convert, and the result is used as the module was."""

import math
from math import sqrt

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from tests.models.conversion.common import Net, assert_same, reloaded


@pytest.mark.parametrize(
    "forward",
    [
        lambda _, x: x / math.sqrt(x.size(1)) + math.pow(len(x), 2) * math.pi,
        lambda _, x: x / sqrt(x.size(1)) / np.sqrt(x.size(0)),
        lambda _, x: x.sum(1).clamp(min=float("-inf")) / float(x.size(1)),
        lambda _, x: x[:, int(x.size(1) / 4) : int(0.75 * x.size(1))] * int("3"),
        lambda _, x: x * int((7 - x.size(1)) / 2.0) * isinstance(len(x), int),
    ],
)
def test_pythons_number_functions_take_named_sizes(forward):
    net, names = Net(forward), dict(globals())
    model = rv.from_torch(net, "batch seq")
    assert globals() == names
    for shape in ((1, 10), (3, 13), (2, 200)):
        assert_same(model, net, torch.randn(shape), modes=[False])


def test_an_image_may_have_to_divide_into_patches():
    def forward(_, x):
        batch, height, width = x.shape
        return x.reshape(batch, height // 4, 4, width // 4, 4).amax((2, 4))

    net = Net(forward)
    assert_same(rv.from_torch(net, "batch h w"), net, torch.randn(2, 8, 20))


@pytest.mark.parametrize("block", [3, 4, 5])
def test_code_that_pads_only_when_it_must_takes_every_length(block):
    def forward(_, x):
        if x.size(1) % block != 0:
            x = nn.functional.pad(x, (0, -x.size(1) % block))
        return x.reshape(x.size(0), x.size(1) // block, block).sum(2)

    net = Net(forward)
    model = rv.from_torch(net, "batch seq")
    for length in range(1, 12):
        assert_same(model, net, torch.randn(2, length), modes=[False])


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 4)])
def test_a_softmax_without_dim_takes_the_axis_that_torch_does(shape):
    net, x = nn.Sequential(nn.Softmax(), nn.LogSoftmax()), torch.randn(shape)
    assert_same(rv.from_torch(net, x), net, x)


def test_a_multiple_of_a_limit_follows_the_dtype():
    net = Net(lambda _, x: (x + 2 * torch.finfo(x.dtype).eps).clamp(torch.finfo(x.dtype).min / 2))
    x = torch.tensor([0.0, -math.inf], dtype=torch.float64)
    assert_close(rv.from_torch(net, "batch").double()(x), net(x), atol=0, rtol=0)


def test_a_sequential_can_still_be_indexed(tmp_path):
    model = rv.from_torch(nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 2)), "batch 4")
    for each in (model, reloaded(model, tmp_path), rv.lora(model)):
        assert len(each) == 3 and list(each) == list(each.children())
        assert each[0].weight.shape == (3, 4) and each[-1].weight.shape == (2, 3)
    assert not hasattr(rv.Sequential("batch 4", nn.ReLU()), "__len__")


def test_a_layer_that_the_module_keeps_in_eval_mode_can_be_adapted_and_saved(tmp_path):
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    net = nn.Sequential(Frozen(nn.Linear(4, 4), nn.Dropout()))
    model, x = rv.from_torch(net, "batch 4"), torch.randn(3, 4)
    assert_close(reloaded(rv.lora(model), tmp_path).train()(x), net.train()(x))


def test_a_stock_layer_that_is_given_more_arguments_can_be_cut_at():
    up = nn.ConvTranspose1d(2, 2, 3, stride=2)
    net, x = Net(lambda self, x: self.up(x, output_size=[8]).exp(), up=up), torch.randn(1, 2, 3)
    assert_close(rv.cut(rv.from_torch(net, x), after="up")(x), up(x, output_size=[8]))
