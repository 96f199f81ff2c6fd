"""The channels-last batch norm is differentiated in every way that torch's is."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranvier as rv
from ranvier import layers as L
from ranvier.runtime import normalization
from tests.models.common import roughened

pytestmark = pytest.mark.usefixtures("own_batch_norm")


def penalty(model, x):
    (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def after_a_change_in_place(model, x):
    return torch.autograd.grad(model(x).relu_().square().sum(), [x, *model.parameters()])


def saved_contiguous(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y.detach().contiguous(), lambda y: y):
        loss = model(x).sin().sum()
    return torch.autograd.grad(loss, [x, *model.parameters()])


def batched(model, x):
    y = model(x)
    dy = torch.stack([y.detach().sin(), y.detach().cos()])
    return torch.autograd.grad(y, [x, *model.parameters()], dy, is_grads_batched=True)


def checkpointed_and_watched(model, x):
    with rv.watch(nan=True) as watcher:
        loss = checkpoint(lambda x: model(x).sin(), x, use_reentrant=False).sum()
        gradients = torch.autograd.grad(loss, [x, *model.parameters()])
    assert not (watcher.faults or watcher.unfollowed or watcher.findings)
    return gradients


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float() / 1000


def twins(shape, ours, theirs, filters=16):
    layers = L.Conv(filters, 3), L.BatchNorm(name="norm"), *ours
    model = roughened(rv.Sequential(("b", *shape[1:]), *layers))
    model.norm.weight.data.abs_()
    twin = nn.Sequential(nn.Conv2d(shape[1], filters, 3), nn.BatchNorm2d(filters), *theirs)
    twin.load_state_dict(dict(zip(twin.state_dict(), model.state_dict().values(), strict=True)))
    return model, twin, torch.randn(shape, requires_grad=True)


def assert_agree(work, model, twin, x):
    assert_close(work(model, x), work(twin, x), atol=1e-3, rtol=1e-3, equal_nan=True)
    assert_close([*model.buffers()], [*twin.buffers()], atol=1e-3, rtol=1e-3)


USES = [penalty, tangent, after_a_change_in_place, saved_contiguous, batched, under_autocast]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("work", [*USES, checkpointed_and_watched])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("small", [0, 2**17], ids=["ours", "contiguous"])
@pytest.mark.parametrize("pools", [0, 1])
def test_it_agrees_with_torchs(work, training, small, pools, monkeypatch):
    monkeypatch.setattr(normalization, "_SMALL", small)
    model, twin, x = twins((5, 3, 9, 9), [L.MaxPool(2)] * pools, [nn.MaxPool2d(2)] * pools)
    assert_agree(work, model.train(training), twin.train(training), x)


@pytest.mark.parametrize("seed", range(40))
def test_it_agrees_before_any_max_pool(seed):
    draw = random.Random(seed)
    kernel, stride = ([draw.randint(1, 4) for _ in "hw"] for _ in range(2))
    pads = [[draw.randrange(size)] * 2 if seed % 4 else [0, size - 1] for size in kernel]
    shape = draw.randint(2, 4), 3, *(draw.choice([size + 2, 11]) for size in kernel)
    ours = [L.Activation("relu")] * (seed % 2) + [L.MaxPool(kernel, stride=stride, padding=pads)]
    theirs = [nn.ReLU()] * (seed % 2) + [nn.ConstantPad2d(pads[1] + pads[0], -torch.inf)]
    theirs.append(nn.MaxPool2d(kernel, stride))
    assert_agree(saved_contiguous, *twins(shape, ours, theirs, draw.choice([1, 5, 16])))


@pytest.mark.parametrize("scale", [1.0, -1.0, 0.0, torch.inf, torch.nan])
def test_only_a_positive_scale_waits_for_the_max_pool(scale):
    model, twin, x = twins((5, 3, 10, 10), [L.Activation("relu"), L.MaxPool(2)], [nn.ReLU()])
    twin.append(nn.MaxPool2d(2))
    model.norm.weight.data[3] = twin[1].weight.data[3] = scale
    model.norm.bias.data[3] = twin[1].bias.data[3] = 1.0
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x)
    scaled = [e.input_shapes[0] for e in profile.events() if e.name == "aten::native_batch_norm"]
    assert scaled == [[5, 16, 4, 4] if scale == 1 else [5, 16, 8, 8]]
    twin(x)
    if scale != torch.inf:  # which of its results are NaN depends on the order of operations
        assert_agree(after_a_change_in_place, model, twin, x)


def test_a_deleted_model_frees_its_weights_at_once():
    model, _, x = twins((5, 3, 10, 10), [L.MaxPool(2)], [])
    weight = weakref.ref(model.norm.weight)
    gc.collect()
    gc.disable()
    try:
        model(x).sum().backward()
        del model
        assert weight() is None
    finally:
        gc.enable()
