"""A ReLU or a batch norm overwrites its input only where nothing else can see that."""

import copy
import random
from functools import partial

import pytest
import torch
from torch.utils import checkpoint

import ranvier as rv
from ranvier import layers as L
from tests.models.common import roughened

pytestmark = pytest.mark.usefixtures("own_batch_norm")


def conv(**options):
    return L.Conv(4, 3, padding=1, **options)


def relu():
    return L.Activation("relu")


def results(model, x):
    x = x.clone().requires_grad_()
    outputs = model(x)
    loss = sum(y.sin().mean() for y in outputs)
    gradients = torch.autograd.grad(loss, [x, *model.parameters()], materialize_grads=True)
    return x, outputs, gradients, [*model.buffers()]


@pytest.mark.parametrize("seed", range(40))
def test_any_wiring_gives_what_the_layers_give_one_by_one(seed):
    draw, shared = random.Random(seed), relu()
    parts = [conv, conv, L.BatchNorm, L.BatchNorm, relu, lambda: shared, lambda: torch.relu]
    parts += [partial(conv, activation="relu"), partial(conv, activation="tanh"), L.Chain]
    parts += [partial(L.MaxPool, 3, stride=1, padding=1)] * 2
    groups = [L.Chain, L.Residual, lambda *layers: lambda x: sum(L.Parallel(*layers)(x))]
    values = [rv.Input("batch 4 5 5")]
    for _ in range(8):
        layer = draw.choice(parts)()
        if draw.random() < 0.3:
            layer = draw.choice(groups)(layer, draw.choice(parts)(), draw.choice(parts)())
        values.append(layer(values[-1] if draw.random() < 0.7 else draw.choice(values)))
    model = roughened(rv.Model(values[0], (values[-1], *draw.sample(values[1:], 2))))
    model.train(draw.random() < 0.7)
    twin, x = copy.deepcopy(model).double(), torch.randn(3, 4, 5, 5)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        expected = results(twin, x.double())
    torch.testing.assert_close(results(model, x), expected, check_dtype=False, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("group", [L.Chain, L.Residual])
def test_a_block_centres_and_rectifies_in_place(group):
    model = rv.Sequential("batch 4 5 5", group(conv(), L.BatchNorm(), relu()))
    with torch.profiler.profile() as profile:
        model(torch.randn(3, 4, 5, 5))
    assert {"aten::sub_", "aten::relu_"} <= {event.key for event in profile.key_averages()}


def test_a_relu_that_comes_twice_in_a_residual_leaves_its_input():
    twice, middle, x = relu(), conv(), torch.randn(3, 4, 5, 5)
    model = rv.Sequential("batch 4 5 5", L.Residual(twice, middle, twice))
    expected = x + middle(x.relu()).relu()
    torch.testing.assert_close(model(x), expected)


def test_selective_checkpointing_may_keep_a_convolutions_result():
    model = rv.Sequential("batch 4 5 5", conv(), relu(), conv(activation="relu"))
    keep = [torch.ops.aten.convolution.default]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, keep)
    kept = partial(checkpoint.checkpoint, model, use_reentrant=False, context_fn=contexts)
    x = torch.randn(3, 4, 5, 5, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (kept, model)))
