"""Updates below the precision of a float16 or bfloat16 parameter add up."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ranvier import functional as F, optimizers as O
from tests.optimizers.table import ROWS, drive, each, plainest, random_tree, train, trainable

SHAPES = {"wide": (3, 5), "tall": (6, 4), "conv": (2, 4, 3), "gain": ()}

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
PATHS = pytest.mark.parametrize(
    "tx", [O.sgd(1e-4), O.adam(1e-4), O.adamax(1e-4)], ids=["fused sgd", "fused adam", "pure"]
)


def cast(tree, dtype):
    return F.deep_new(tree, lambda x: x.detach().to(dtype))


def one(dtype):
    return nn.Parameter(torch.ones(1, dtype=dtype))


def slopes(param, count):
    return [torch.ones_like(param)] * count


@HALVES
@PATHS
def test_small_updates_add_up(tx, dtype):
    param = one(dtype)
    drive(O.as_optimizer(tx, [param]), param, slopes(param, 200))
    assert param == torch.tensor(0.98, dtype=dtype)


@HALVES
@each([row for row in plainest(ROWS) if row.descends])
def test_training_is_float32s_rounded_and_resumes_exactly(row, dtype):
    tx, (start, *gradients) = row.make(O), [random_tree(dtype, SHAPES) for _ in range(7)]
    wide = trainable(cast(start, torch.float32))
    drive(O.as_optimizer(tx, wide), wide, cast(gradients, torch.float32))

    params, file = trainable(start), io.BytesIO()
    first = O.as_optimizer(tx, params)
    drive(first, params, gradients[:3])
    torch.save(first.state_dict(), file)
    second = O.as_optimizer(tx, params)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    drive(second, params, gradients[3:])

    exact = F.deep_new(params, lambda p: p.float() + second.state[p]["param_remainder"])
    assert_close(exact, wide, rtol=0, atol=0)
    assert_close(params, cast(wide, dtype), rtol=0, atol=0)


@PATHS
def test_a_state_without_remainders_loads(tx):
    param = one(torch.bfloat16)
    optimizer = O.as_optimizer(tx, [param])
    drive(optimizer, param, slopes(param, 5))
    saved = optimizer.state_dict()
    saved["state"] = {0: {k: v for k, v in saved["state"][0].items() if k != "param_remainder"}}
    optimizer.load_state_dict(saved)
    assert_close(optimizer.state[param], {**saved["state"][0], "param_remainder": torch.zeros(1)})


@PATHS
def test_a_state_with_remainders_loads_for_float32_parameters(tx):
    param = one(torch.float32)
    optimizer = O.as_optimizer(tx, [param])
    optimizer.load_state_dict(O.as_optimizer(tx, [one(torch.bfloat16)]).state_dict())
    assert "param_remainder" not in optimizer.state[param]
    assert drive(optimizer, param, slopes(param, 1)).item() == pytest.approx(0.9999)


@PATHS
def test_a_model_may_be_cast_to_half_precision_between_steps(tx):
    param = one(torch.float32)
    optimizer = O.as_optimizer(tx, [param])
    drive(optimizer, param, slopes(param, 1))
    param.data = param.data.bfloat16()
    assert drive(optimizer, param, slopes(param, 200)) == torch.tensor(0.98, dtype=param.dtype)


@pytest.mark.parametrize("tx", [O.sgd(1.0), O.chain(O.sgd(1.0), O.clip(9.0))])
def test_an_overwritten_weight_drops_its_remainder(tx):
    param = nn.Parameter(torch.tensor([100.0, -torch.inf], dtype=torch.bfloat16))
    optimizer = O.as_optimizer(tx, [param])
    drive(optimizer, param, [torch.full_like(param, 0.125)])
    assert optimizer.state[param]["param_remainder"].tolist() == [-0.125, 0]
    param.data[0] = 0
    assert drive(optimizer, param, [torch.zeros_like(param)]).tolist() == [0, -torch.inf]


@HALVES
@PATHS
def test_pure_steps_can_carry_the_remainder(tx, dtype):
    params = {"half": torch.tensor([1, -torch.inf], dtype=dtype), "full": torch.ones(1)}
    after = train(O.chain(tx, O.carry_remainder()), params, [F.ones_like(params)] * 200)
    assert_close(after["half"], torch.tensor([0.98, -torch.inf], dtype=dtype), rtol=0, atol=0)
    assert after["full"].item() == pytest.approx(0.98, rel=1e-5)
