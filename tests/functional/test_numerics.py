import math

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose
from scipy import special
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from ranvier import Input, ShapeError, functional as F

INF = math.inf

FUNCTIONS = {
    "logsumexp": lambda x: F.logsumexp(x, -1),
    "mean_and_variance": lambda x: torch.stack(F.mean_and_variance(x, 0, keepdim=False)),
    "normalize": lambda x: F.normalize(x, *F.mean_and_variance(x, -1), x[0], 0.5),
    "l2_normalize": F.l2_normalize,
    "xlogy": lambda x: F.xlogy(x, x + 1) + F.xlogy(2, x),
    "reciprocal": F.reciprocal,
}
each_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@st.composite
def reductions(draw):
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=4))
    x = draw(arrays.arrays(np.float64, shape, elements=st.floats(-1e3, 1e3)))
    return x, draw(st.none() | arrays.valid_tuple_axes(len(shape))), draw(st.booleans())


@given(reductions())
def test_reductions_agree_with_scipy_and_numpy(case):
    x, dim, keepdim = case
    options = {"axis": dim, "keepdims": keepdim}
    ours = [F.logsumexp(x, dim, keepdim), *F.mean_and_variance(x, dim, keepdim)]
    theirs = [np.logaddexp.reduce(x, axis=None) if x.ndim == 0 else special.logsumexp(x, **options)]
    for a, b in zip(ours, [*theirs, x.mean(**options), x.var(**options)], strict=True):
        assert_close(a, torch.as_tensor(b), rtol=1e-12, atol=1e-11)


@each_function
def test_derivatives_agree_with_finite_differences_in_every_mode(function):
    x = (torch.rand(2, 3, dtype=torch.float64) + 0.5).requires_grad_()
    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@each_function
@pytest.mark.filterwarnings("error")
def test_vmap_equals_a_loop(function):
    x = torch.rand(4, 2, 3) + 0.5
    assert_close(torch.vmap(function)(x), torch.stack([function(row) for row in x]))


@each_function
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_keeps_its_dtype(function, dtype):
    x = torch.tensor([[1.0, 2.0, 4.0], [3.0, 1.0, 2.0]])
    kept = torch.float32 if function is FUNCTIONS["mean_and_variance"] else dtype
    assert_close(function(x.to(dtype)), function(x).to(kept), rtol=3e-2, atol=3e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("values", [[0, 600, 1200], [1024, 1032, 1032], [6e4, -6e4, 0]])
def test_statistics_of_half_precision_are_good_enough_to_normalize_with(dtype, values):
    x = torch.tensor(values, dtype=dtype)
    expected = torch.layer_norm(x.double(), (3,), eps=1e-6).to(dtype)
    assert_close(F.normalize(x, *F.mean_and_variance(x)), expected)
    assert [part.dtype for part in F.mean_and_variance(Input("n", dtype))] == [torch.float32] * 2


@each_function
def test_integers_give_floats_and_the_input_is_unchanged(function):
    x = torch.tensor([[1, 2, 4], [3, 1, 2]])
    floats = x.float()
    assert_close(function(floats), function(x))
    assert torch.equal(x, floats)


def test_everything_compiles_to_one_graph():
    def work(x):
        return [function(x) for function in FUNCTIONS.values()], F.to_predicate(x.sum())

    x = torch.rand(2, 3) + 0.5
    assert_close(torch.compile(work, fullgraph=True, dynamic=True, backend="eager")(x), work(x))


def test_logsumexp_is_as_accurate_as_float32_allows():
    assert F.logsumexp([1000, 1000]).item() == pytest.approx(1000.693, abs=1e-3)
    x = torch.randn(5, 500) * torch.tensor([[1e-3], [1], [30], [1e10], [1e37]])
    assert_allclose(F.logsumexp(x, 1), special.logsumexp(x.double().numpy(), 1), rtol=2e-7)


@pytest.mark.parametrize("offset", [0, 10, -26, -30, -100, 1000, -1000, -INF])
def test_logsumexp_of_a_large_tensor_is_right_whether_or_not_it_shifts(offset):
    x = torch.randn(512, 512)
    x[1] += offset  # The sample that chooses the method misses this row.
    exact = x.double().numpy()
    y = F.logsumexp(x.requires_grad_(), 1)
    assert_allclose(y.detach(), special.logsumexp(exact, 1), rtol=3e-7)
    with np.errstate(invalid="ignore"):
        slopes = np.nan_to_num(special.softmax(exact, 1))
    assert_allclose(torch.autograd.grad(y.sum(), x)[0], slopes, rtol=5e-6)


@pytest.mark.parametrize("columns", [2, 3000, 2**16])
@pytest.mark.parametrize("tracked", [False, True])
def test_every_method_of_reducing_gives_the_same_values(columns, tracked):
    x = torch.randn(6, columns, dtype=torch.float64)
    x[1] += 1e4
    x[2], x[3, 1], x[4, 1], x[5, 1] = -INF, INF, -INF, math.nan
    exact = x.numpy()
    x = x.clone().requires_grad_(tracked)
    with np.errstate(invalid="ignore"):
        expected = [special.logsumexp(exact, 1), exact.mean(1), exact.var(1)]
    actual = torch.stack([F.logsumexp(x, 1), *F.mean_and_variance(x, 1, False)])
    assert_allclose(actual.detach(), expected, rtol=1e-10)


@pytest.mark.parametrize("offset", [0, 300])
@pytest.mark.parametrize("shape", [(1100, 40, 30), (3, 700, 700), (768, 20, 20)])
@pytest.mark.parametrize("dim", [None, 0, 1, -1, (0, 1), (0, 2)])
def test_reductions_hold_when_summed_in_blocks(offset, shape, dim):
    x = torch.randn(shape) + offset
    exact = x.double()
    axes = (0, 1, 2) if dim is None else dim
    assert_close(F.logsumexp(x, dim), exact.logsumexp(axes).float())
    variance, mean = torch.var_mean(exact, axes, correction=0)
    moments = F.mean_and_variance(x, dim, keepdim=False)
    assert_close(moments, (mean.float(), variance.float()), atol=1e-5, rtol=1e-5)


def test_a_tensor_of_several_blocks_carries_its_tangent():
    x = torch.randn(1100, 1000)
    with forward_ad.dual_level():
        y = F.logsumexp(forward_ad.make_dual(x, torch.ones_like(x)), 1)
        assert_close(forward_ad.unpack_dual(y).tangent, torch.ones(1100))


def test_a_dual_tensor_gets_logsumexps_own_derivative():
    with forward_ad.dual_level():
        x = forward_ad.make_dual(torch.tensor([[-INF, -INF], [1e10, 1e10]]), torch.ones(2, 2))
        assert forward_ad.unpack_dual(F.logsumexp(x, 1)).tangent.tolist() == [0, 1]


def test_a_small_trace_of_logsumexp_can_be_differentiated_later():
    traced = make_fx(lambda x: F.logsumexp(x, 1))(torch.ones(1, 2))
    x = torch.full((1, 2), -INF, requires_grad=True)
    assert not torch.autograd.grad(traced(x).sum(), x)[0].any()


def test_a_trace_of_logsumexp_does_not_depend_on_the_example():
    x = torch.randn(512, 512)
    traced = make_fx(lambda x: F.logsumexp(x, 1))(x)
    assert_close(traced(x + 1000), torch.logsumexp(x + 1000, 1))
    assert_close(torch.vmap(F.logsumexp)(x[None])[0], torch.logsumexp(x, (0, 1)))


def test_logsumexp_of_a_masked_row_has_zero_derivatives():
    x = torch.tensor([[-INF, -INF], [0.0, -INF]], requires_grad=True)
    y = F.logsumexp(x, 1)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert y.tolist() == [-INF, 0]
    assert slope.tolist() == [[0, 0], [1, 0]]
    assert not torch.autograd.grad(slope[:, 0].sum(), x)[0].any()
    tangent = torch.func.jvp(lambda x: F.logsumexp(x, 1), (x,), (torch.ones(2, 2),))[1]
    assert tangent.tolist() == [0, 1]


@pytest.mark.parametrize("columns", [3, 2**17])
def test_infinite_terms_share_the_gradient_of_logsumexp(columns):
    x, expected = torch.randn(3, columns), torch.zeros(3, columns)
    x[0, 1] = x[1, 0] = x[1, 2] = INF
    expected[0, 1], expected[1, 0], expected[1, 2], expected[2] = 1, 0.5, 0.5, x[2].softmax(0)
    y = F.logsumexp(x.requires_grad_(), 1)
    assert_close(y, x.logsumexp(1))
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)
    assert_close(torch.vmap(torch.func.grad(F.logsumexp))(x), expected)
    tangent = torch.func.jvp(lambda x: F.logsumexp(x, 1), (x,), (torch.ones_like(x),))[1]
    assert_close(tangent, torch.ones(3))


def test_logsumexp_at_the_edges():
    assert F.logsumexp([INF, 0.0]) == INF
    assert F.logsumexp([math.nan, 0.0]).isnan()
    assert F.logsumexp(torch.ones(2, 0), 1).tolist() == [-INF, -INF]
    assert F.logsumexp([1.0, 2.0], ()).tolist() == [1, 2]
    assert F.logsumexp([[1.0, 2.0]], np.int64(0)).tolist() == [1, 2]


@pytest.mark.parametrize(("dim", "message"), [(2, "dim 2 is out of range"), ((0, -2), "twice")])
def test_a_bad_dim_is_refused(dim, message):
    with pytest.raises(ShapeError, match=f"logsumexp: .*{message}"):
        F.logsumexp(torch.ones(2, 3), dim)


def test_variance_survives_a_large_mean():
    assert_close(F.mean_and_variance([10000, 10001, 10002])[1], torch.tensor([2 / 3]))
    assert F.mean_and_variance(torch.full((999,), 10000.1))[1] >= 0
    spike = torch.tensor([1000.0] + [0.0] * 99).half()
    assert F.mean_and_variance(spike)[1].item() == pytest.approx(9900, rel=1e-3)


@pytest.mark.parametrize(
    ("x", "y", "slopes"),
    [(0, 0, [0, 0]), (0, -1, [0, 0]), (0, 2, [math.log(2), 0]), (3, 2, [math.log(2), 1.5])],
)
def test_xlogy_has_finite_gradients_where_x_is_zero(x, y, slopes):
    point = torch.tensor([x, y], dtype=torch.float64, requires_grad=True)
    value = F.xlogy(*point)
    assert_allclose(value.item(), special.xlogy(x, y))
    assert_allclose(torch.autograd.grad(value, point)[0], slopes)


def test_a_number_takes_the_precision_of_the_tensor_beside_it():
    assert F.xlogy(torch.ones((), dtype=torch.float64), 0.1).item() == pytest.approx(
        math.log(0.1), rel=1e-15
    )


@pytest.mark.parametrize("y", [1e5, 1e-9])
def test_a_number_beside_half_precision_may_be_outside_its_range(y):
    assert_close(F.xlogy(torch.ones(()).half(), y), torch.tensor(math.log(y)).half())


def test_normalize_equals_layer_norm():
    x, gamma, bias = torch.randn(3, 4), torch.randn(4), torch.randn(4)
    ours = F.normalize(x, *F.mean_and_variance(x, -1), gamma, bias, eps=0.1)
    assert_close(ours, torch.layer_norm(x, (4,), gamma, bias, 0.1))
    assert F.normalize(5.0, 1.0, 4.0, eps=0) == F.normalize(2, 0, 1, eps=0) == 2
    assert F.normalize([6.0], 2, 4, eps=0) == 2  # 4 cannot be torch's dim.


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [((), {}), ((), {"dim": 1}), ((2,), {}), ((2.0, -1), {}), ((2, 1), {}), ((), {"p": 2})],
)
def test_normalize_called_torchs_way_names_l2_normalize(args, kwargs):
    with pytest.raises(TypeError, match="l2_normalize"):
        F.normalize(torch.ones(2, 3), *args, **kwargs)


def test_statistics_may_not_enlarge_the_input():
    with pytest.raises(ShapeError, match=r"mean of shape \(4, 1\) would enlarge x, \(4,\)"):
        F.normalize(torch.ones(4), torch.ones(4, 1), 1.0)


@pytest.mark.parametrize("scale", [1e-15, 1.0])
@pytest.mark.parametrize("dim", [0, -1, (0, 2)])
def test_l2_normalize_equals_torchs_in_its_range(dim, scale):
    x = scale * torch.randn(2, 3, 4)
    assert_close(F.l2_normalize(x, dim), torch.nn.functional.normalize(x, dim=dim))


@pytest.mark.parametrize(("dtype", "large"), [(torch.float16, 6e4), (torch.float32, 3e38)])
def test_l2_normalize_of_huge_values_and_of_zeros(dtype, large):
    x = torch.tensor([[large, large], [0, 0]], dtype=dtype, requires_grad=True)
    y = F.l2_normalize(x)
    assert_allclose(y.detach(), [[0.707, 0.707], [0, 0]], atol=1e-3)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "value", [0, 2, 1e-60, math.nan, None, "", "a", [], np.zeros(1), torch.tensor([[-3]])]
)
def test_to_predicate_is_pythons_truth(value):
    assert_close(F.to_predicate(value), torch.tensor(bool(value)))


@pytest.mark.parametrize("value", [torch.ones(2), np.ones(0), [1, 2]])
def test_to_predicate_needs_exactly_one_element(value):
    with pytest.raises(ShapeError, match="to_predicate: expected one element"):
        F.to_predicate(value)
