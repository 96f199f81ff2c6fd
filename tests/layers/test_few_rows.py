"""A dense layer shares a product with a few rows among threads, and gives torch's values."""

import pytest
import torch
from torch.testing import assert_close

from ranvier import functional as F
from ranvier.functional import few_rows, linear

WEIGHT = torch.randn(768, 384, generator=torch.Generator().manual_seed(0)) / 20


@pytest.fixture
def slicings(monkeypatch):
    """The number of slices in each sliced product, on a machine where it pays, with six threads."""
    seen = []

    def product(*args):
        seen.append(args[-1])
        return few_rows.sliced_product(*args)

    monkeypatch.setattr(few_rows, "_is_mkl_on_amd", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(linear, "sliced_product", product)
    return seen


@pytest.mark.parametrize("leading", [(), (1,), (3,), (1, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize(("units", "slices"), [(768, 6), (764, 2)])
@pytest.mark.parametrize("biased", [False, True])
@torch.no_grad()
def test_a_sliced_product_is_the_whole_one(slicings, leading, units, slices, biased):
    x, weight = torch.randn(*leading, 768)[..., ::2], WEIGHT[:units]
    bias = torch.randn(units) if biased else None
    y = F.dense(x, weight, bias)
    assert slicings == [slices]
    assert y.is_contiguous()
    assert_close(y, torch.nn.functional.linear(x, weight, bias))


def test_anything_else_is_left_to_torch(slicings):
    x = torch.randn(1, 384)
    F.dense(x, WEIGHT)
    with torch.no_grad():
        F.dense(x.expand(5, -1), WEIGHT)
        F.dense(x[:0], WEIGHT)
        F.dense(x, WEIGHT[:6])
        F.dense(x, WEIGHT[:761])
        F.dense(x, WEIGHT.T.contiguous().T)
        F.dense(x.double(), WEIGHT.double())
        torch.vmap(F.dense, (0, None))(x, WEIGHT)
        torch.compile(F.dense, fullgraph=True, backend="eager")(x, WEIGHT)
        with torch.autocast("cpu"):
            F.dense(x, WEIGHT)
        with torch.overrides.BaseTorchFunctionMode():
            F.dense(x, WEIGHT)
    assert slicings == []
