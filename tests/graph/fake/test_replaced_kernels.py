"""Calls whose shapes torch's own fake kernels cannot give for named sizes."""

from functools import partial

import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

import ranvier as rv


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.complex(x, x + 1).mH,
        lambda x: torch.kron(x[0], x),
        lambda x: nnf.gaussian_nll_loss(x, -x, x.exp()),
        lambda x: nnf.gaussian_nll_loss(x, -x, x[..., 0].exp(), reduction="none"),
    ],
)
def test_the_composed_shape_and_the_values_are_torchs(call):
    symbol, x = rv.Input("b 2 n"), torch.randn(3, 2, 5)
    model = rv.Model(symbol, call(symbol))
    assert_close(model(x), call(x))
    assert model(rv.Input("3 2 5")).shape == call(x).shape


@pytest.mark.parametrize("scale", [0.6, 0.3, 1.1])
def test_a_decimal_scale_gives_torchs_length_at_every_size(scale):
    resize = partial(nnf.interpolate, scale_factor=scale)
    model = rv.Sequential("b 1 n", resize)
    for n in range(5, 500, 15):
        composed = model.output_shape(rv.Spec((1, 1, n), torch.float32))
        assert composed.shape == resize(torch.ones(1, 1, n)).shape


def test_a_scale_that_rounds_below_a_whole_number_has_no_formula():
    with pytest.raises(rv.ShapeError, match="no formula"):
        nnf.interpolate(rv.Input("b 1 n"), scale_factor=0.29)
