"""On awkward gradients, the fused kernels are about as exact as torch's plain float32 loop."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn, optim

from ranvier import optimizers as O

from .table import drive, trainable

STEPS = 4


def with_one(value, x):
    x[1].view(-1)[torch.randint(x[1].numel(), ())] = value
    return x


# Each reshapes normal noise, whose first axis is the step.
GRADIENTS = {
    "large mean": lambda x: x + 1e4,
    "nearly constant": lambda x: 0.1 + 1e-6 * x,
    "sparse": lambda x: x * (torch.rand(x.shape[1:]) < 0.1) * (torch.rand(x.shape) < 0.5),
    "one outlier": partial(with_one, 1e12),
    "one NaN": partial(with_one, torch.nan),
    "tiny": lambda x: 1e-20 * x,
}

SGD, ADAM, ADAMW = (
    partial(kind, lr=0.1, foreach=False) for kind in (optim.SGD, optim.Adam, optim.AdamW)
)
DECAY = O.add_decayed_weights(0.2)
TWINS = {
    "sgd": (O.sgd(0.1), SGD),
    "momentum": (O.sgd(0.1, 0.9), partial(SGD, momentum=0.9)),
    "nesterov": (
        O.chain(DECAY, O.sgd(0.1, 0.9, True)),
        partial(SGD, momentum=0.9, nesterov=True, weight_decay=0.2),
    ),
    "adam": (O.adam(0.1), ADAM),
    "adam with L2": (O.chain(DECAY, O.adam(0.1)), partial(ADAM, weight_decay=0.2)),
    "adamw": (O.adamw(0.1, weight_decay=0.2), partial(ADAMW, weight_decay=0.2)),
}


def plainly(twin, start, gradients, max_norm, dtype):
    param = nn.Parameter(start.to(dtype, copy=True))
    optimizer = twin([param])
    for gradient in gradients.to(dtype, copy=True):
        param.grad = gradient / (gradient.norm() / max_norm).clamp(min=1) if max_norm else gradient
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize("kind", GRADIENTS)
@pytest.mark.parametrize("name", TWINS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 2**16),
    columns=st.integers(5, 300),  # Whole vector registers, and a tail.
    max_norm=st.sampled_from([None, 1.0]),
    transposed=st.booleans(),
)
def test_a_fused_step_is_as_exact_as_a_plain_one(name, kind, seed, columns, max_norm, transposed):
    torch.manual_seed(seed)
    (tx, twin), start = TWINS[name], torch.randn(7, columns) * (torch.rand(7, columns) < 0.5)
    gradients = GRADIENTS[kind](torch.randn(STEPS, 7, columns))
    exact = plainly(twin, start, gradients, max_norm, torch.float64)
    plain = plainly(twin, start, gradients, max_norm, torch.float32)

    param = trainable(start.T.contiguous().T if transposed else start)
    tx = O.chain(O.clip_by_global_norm(max_norm), tx) if max_norm else tx
    ours = drive(O.as_optimizer(tx, [param]), param, gradients).detach()

    assert torch.equal(ours.isnan(), exact.isnan())
    assert torch.equal(ours == 0, exact == 0)
    # Relative to how far each element could have gone, so that an outlier excuses no other.
    reach = plainly(twin, -start.abs(), gradients.abs(), max_norm, torch.float64).abs()
    ours_off, plain_off = (((x - exact) / reach).nan_to_num().abs().max() for x in (ours, plain))
    assert ours_off <= 4 * max(plain_off, torch.finfo().eps)
