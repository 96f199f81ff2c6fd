"""The fused kernels are chosen by a chain's structure, and give the pure results."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ranvier import functional as F, optimizers as O
from tests.optimizers.table import drive, random_tree, train, trainable

SHAPES = {"weight": (5, 7), "kernel": (4, 3, 2, 2), "bias": (37,), "gain": (), "empty": (0, 2)}
WARMUP = O.warmup_cosine_decay_schedule(0.0, 0.1, 2, 8)


@pytest.fixture
def kernels(monkeypatch):
    used = set()

    def spy(name):
        kernel = getattr(torch, f"_fused_{name}_")

        def record(*args, **kwargs):
            used.add(name)
            kernel(*args, **kwargs)

        monkeypatch.setattr(torch, f"_fused_{name}_", record)

    for name in ("sgd", "adam", "adamw"):
        spy(name)
    return used


def matrices(params):
    return F.deep_new(params, lambda param: param.ndim > 1)


CHAINS = [
    ("sgd", O.sgd(0.1)),
    ("sgd", O.sgd(0.1, 0.0, True)),
    ("sgd", O.sgd(WARMUP, 0.9)),
    ("sgd", O.chain(O.clip(0.5), O.add_decayed_weights(0.1, matrices), O.sgd(0.1, 0.9, True))),
    ("sgd", O.scale(-0.1)),
    ("adam", O.adam(0.1, 0.5, 0.9, 1e-2)),
    ("adam", O.chain(O.add_decayed_weights(0.1), O.adam(0.1))),
    ("adam", O.chain(O.scale_by_adam(), O.scale_by_schedule(WARMUP), O.scale(-2.0))),
    ("adamw", O.adamw(0.1, weight_decay=0.3, mask=matrices)),
    ("adamw", O.chain(O.clip_by_global_norm(11.0), O.adamw(WARMUP, eps=0.1))),
    ("adamw", O.chain(O.centralize(), O.adamw(lambda step: torch.cos(step) / 10), O.scale(0.5))),
    (None, O.nadam(0.1)),
    (None, O.adam(0.1, eps=0.0)),
    (None, O.adam(0.1, eps_root=0.1)),
    (None, O.adamw(0.1, weight_decay=WARMUP)),
    (None, O.chain(O.scale(3.0), O.adam(0.1))),
    (None, O.chain(O.adam(0.1), O.clip(0.05))),
    (None, O.chain(O.trace(0.9), O.add_decayed_weights(0.1), O.scale(-0.1))),
    (None, O.chain(O.add_decayed_weights(0.1), O.adamw(0.1, weight_decay=0.1))),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kernel", "tx"), CHAINS)
def test_chain_gives_the_pure_results(kernel, tx, dtype, kernels):
    start, *gradients = (random_tree(dtype, SHAPES) for _ in range(7))
    params = trainable(start)
    drive(O.as_optimizer(tx, params), params, gradients)

    assert kernels == ({kernel} if kernel else set())
    # The user's own schedule is in float32.
    tolerance = 1e-12 if dtype == torch.float64 and "lambda" not in repr(tx) else 2e-6
    assert_close(params, train(tx, start, gradients), rtol=0, atol=tolerance)
    assert_close(F.deep_new(params, lambda param: param.grad), gradients[-1], rtol=0, atol=0)


LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("tx", [O.sgd(0.1), O.sgd(0.1, 0.9), O.adamw(0.1)])
@pytest.mark.parametrize("of_gradient", LAYOUTS)
@pytest.mark.parametrize("of_param", LAYOUTS)
def test_strides_do_not_matter(tx, of_param, of_gradient):
    start, *gradients = torch.randn(4, 4, 3, 2, 5)
    param = nn.Parameter(LAYOUTS[of_param](start))
    optimizer = O.as_optimizer(tx, [param])
    for index, gradient in enumerate(gradients):
        if index == 2:  # The state is now laid out unlike the parameter.
            param.data = LAYOUTS[of_gradient](param.data)
        param.grad = LAYOUTS[of_gradient](gradient)
        optimizer.step()
    assert_close(param.data, train(tx, start, gradients))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "tx", [O.sgd(9.0, 0.9), O.chain(O.clip_by_global_norm(1), O.adamw(0.1)), O.lion(0.1)]
)
def test_half_precision_has_float32_state_before_and_after_loading(tx, dtype):
    start, gradient = torch.randn(40).to(dtype), (1e-3 * torch.randn(40)).to(dtype)
    param, wide = nn.Parameter(start.clone()), nn.Parameter(start.float())
    optimizer, twin = O.as_optimizer(tx, [param]), O.as_optimizer(tx, [wide])
    drive(optimizer, param, [gradient])
    drive(twin, wide, [gradient.float()])
    optimizer.load_state_dict(optimizer.state_dict())

    assert_close(param.data, wide.data.to(dtype), rtol=0, atol=0)
    expected = {**twin.state[wide], "param_remainder": wide.data - param.data}
    assert_close(optimizer.state[param], expected, rtol=0, atol=0)


def test_a_model_may_change_dtype_between_steps():
    model = nn.Linear(3, 2, bias=False)
    start, gradients = model.weight.detach().double(), torch.randn(2, 2, 3)
    optimizer = O.as_optimizer(O.adam(0.1), model)
    drive(optimizer, model.weight, [gradients[0]])
    drive(optimizer, model.double().weight, [gradients[1].double()])
    assert_close(
        model.weight.data, train(O.adam(0.1), start, gradients.double()), atol=1e-6, rtol=0
    )
