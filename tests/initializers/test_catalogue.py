import json
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

from ranvier import ShapeError, initializers
from ranvier.initializers import get

SHAPE = (40, 25, 3, 3)
FAN_IN, FAN_OUT = 225, 360
FAN_AVG = (FAN_IN + FAN_OUT) / 2


def even(variance):
    return stats.uniform(-math.sqrt(3 * variance), 2 * math.sqrt(3 * variance))


def truncated(variance):
    return stats.truncnorm(-2, 2, scale=math.sqrt(variance / stats.truncnorm(-2, 2).var()))


DISTRIBUTIONS = {
    "uniform(scale=0.5)": stats.uniform(-0.5, 1),
    "normal(std=2.0, mean=1.0)": stats.norm(1, 2),
    "truncated_normal(std=0.02)": stats.truncnorm(-2, 2, scale=0.02),
    "truncated_normal(std=3.0, mean=1.0, lower=-0.5)": stats.truncnorm(-0.5, 2, 1, 3),
    "truncated_normal(std=1.0, lower=6.0, upper=7.0)": stats.truncnorm(6, 7),
    "truncated_normal(std=1.0, lower=-99.0, upper=99.0)": stats.truncnorm(-99, 99),
    "lecun_uniform()": even(1 / FAN_IN),
    "lecun_normal()": truncated(1 / FAN_IN),
    "glorot_uniform()": even(1 / FAN_AVG),
    "glorot_normal(scale=3.0)": truncated(3 / FAN_AVG),
    "he_uniform()": even(2 / FAN_IN),
    "he_normal()": truncated(2 / FAN_IN),
    "variance_scaling(mode='fan_out', distribution='normal')": stats.norm(0, FAN_OUT**-0.5),
}
RANDOM = [*DISTRIBUTIONS, "orthogonal()"]
CALLS = [*RANDOM, "zeros()", "ones()", "full(value=0.5)", "identity(gain=2.0)"]


def made(call):
    return eval(call, dict(vars(initializers)))


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def test_every_export_has_a_row():
    assert {made(call).name for call in CALLS} == set(initializers.__all__) - {"get", "Initializer"}


@pytest.mark.parametrize("call", DISTRIBUTIONS)
def test_values_follow_the_distribution(call):
    values, expected = made(call)(SHAPE).flatten().numpy(), DISTRIBUTIONS[call]
    assert values.var() == pytest.approx(expected.var(), rel=0.06)
    assert stats.kstest(values, expected.cdf).pvalue > 1e-3
    low, high = expected.support()
    assert low - 1e-6 <= values.min() and values.max() <= high + 1e-6


@pytest.mark.parametrize("call", CALLS)
def test_an_initializer_is_plain_data(call):
    init = made(call)
    assert repr(init) == call
    assert len({init, made(call), pickle.loads(pickle.dumps(init))}) == 1
    assert get(init.name, **json.loads(json.dumps(init.arguments))) == init
    assert [made(other) for other in CALLS].count(init) == 1
    for name in init.arguments:
        with pytest.raises(AttributeError):
            setattr(init, name, 1.0)


@pytest.mark.parametrize("call", CALLS)
def test_dtype_device_and_generator_are_respected(call):
    init, state = made(call), torch.get_rng_state()
    reference = init((3, 5, 2), generator=seeded())
    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        values = init((3, 5, 2), dtype=dtype, generator=seeded())
        assert values.dtype == dtype and values.is_contiguous()
        torch.testing.assert_close(values.float(), reference, rtol=1e-2, atol=1e-5)
    assert init((10**6, 10**6), device="meta").is_meta
    assert init((0, 3)).shape == (0, 3)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("call", RANDOM)
def test_each_call_draws_afresh_and_follows_the_global_seed(call):
    init = made(call)
    first, second = init((4, 4)), init((4, 4))
    assert not torch.equal(first, second)
    torch.default_generator.manual_seed(0)
    assert torch.equal(first, init((4, 4)))


@pytest.mark.parametrize(
    ("shape", "fans", "variance"),
    [((400, 1, 5, 5), (25, 25), 1 / 25), ((10000,), (18, 144), 1 / 81), ((10000,), None, 1e-4)],
)
def test_given_fans_replace_those_of_the_shape(shape, fans, variance):
    assert get("glorot_uniform")(shape, fans=fans).var().item() == pytest.approx(variance, rel=0.05)


def test_constants():
    assert get("zeros")(2, dtype=torch.bool).tolist() == [False, False]
    assert get("ones")(()).item() == 1
    assert initializers.full(np.int64(7))((1,)).dtype == torch.float32
    assert initializers.identity(2)((3, 2)).tolist() == (2 * np.eye(3, 2)).tolist()


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_an_identity_convolution_passes_its_input_on(groups):
    x, fan = torch.randn(1, 4, 5), 3 * 4 // groups
    weight = initializers.identity()((4, 4 // groups, 3), fans=(fan, fan))
    torch.testing.assert_close(torch.conv1d(x, weight, padding=1, groups=groups), x)


@pytest.mark.parametrize("shape", [(3, 7), (7, 3), (4, 4), (4, 2, 3)])
def test_orthogonal_has_equal_singular_values(shape):
    weight = initializers.orthogonal(2)(shape, dtype=torch.float64).flatten(1)
    np.testing.assert_allclose(np.linalg.svd(weight.numpy())[1], 2, rtol=1e-12)


def test_orthogonal_favours_no_sign():
    corners = torch.stack([initializers.orthogonal()((2, 2))[0, 0] for _ in range(200)])
    assert abs(corners.mean()) < 0.2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("get('he_norml')", ValueError, "did you mean 'he_normal'"),
        ("get('xavier_uniform')", ValueError, "did you mean 'glorot_uniform'"),
        ("get(0.1)", TypeError, r"use full\(0.1\)"),
        ("get('full')", TypeError, "value"),
        ("get(normal(), std=1)", TypeError, "already made"),
        ("he_normal((3, 4))", TypeError, r"write he_normal\(...\)\(shape\)"),
        ("normal(-1)", ValueError, "std must not be negative"),
        ("normal(float('nan'))", ValueError, "std must be finite"),
        ("truncated_normal(lower=2)", ValueError, "lower must be less than upper"),
        ("variance_scaling(mode='fanin')", ValueError, "did you mean 'fan_in'"),
        ("orthogonal()((3,))", ShapeError, r"at least 2 axes, got \(3,\)"),
        ("zeros()((2, -1))", ShapeError, "must not be negative"),
        ("he_normal()((2, 2), fans=(0, 2))", ValueError, "two positive fans"),
    ],
)
def test_a_mistake_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        made(call)


@pytest.mark.parametrize("init", [initializers.normal(), initializers.full(0.5)])
def test_an_integer_dtype_is_not_silently_rounded_to(init):
    with pytest.raises(ValueError, match="int64"):
        init((2,), dtype=torch.int64)


def test_initializers_are_equal_by_kind_and_arguments():
    made = [initializers.he_normal(), initializers.he_uniform(), initializers.he_normal(3)]
    made += [initializers.zeros(), initializers.ones()]
    assert [each == initializers.he_normal(2) for each in made] == [True] + [False] * 4
    assert len({*made, initializers.he_normal(2), initializers.zeros()}) == 5
