"""Named sizes in floating arithmetic and in factories, against the same code on tensors."""

import copy
import math
import operator
import pickle
import random

import numpy as np
import pytest
import torch
from torch.nn import functional as nnf
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.functional.trees.leaves import leaves_of
from ranvier.shapes.dims import evaluate
from tests.models.common import assert_same, reloaded

CALLS = [
    lambda x, h, w: (x * w**-0.5, x * (h / w), 1 / w * x, x * 0.5 * w, x / (h * w) ** 0.5),
    lambda x, h, w: (x + (w - 0.5) / 2, -(w**-1) * x, x > h / 2, w > x, x.clamp(max=1 / h)),
    lambda x, h, w: (x.long() * (w / 2), x * 0.9**w, x * 100 ** (1 / w), x * (np.float32(2) * w)),
    lambda x, h, w: (torch.linspace(-1, 1, w), torch.arange(w) / w, torch.logspace(0, 1 / h, w)),
    lambda x, h, w: (torch.linspace(0.5, h - 0.5, steps=h), torch.eye(w), torch.full((), w)),
    lambda x, h, w: (torch.full((h, w), 1 / w), torch.arange(0.5, w), torch.arange(0, w, 0.25)),
    lambda x, h, w: (x[:, : math.ceil(h / 2)], x[..., math.floor(w / 3) :], x.new_full((), w / 2)),
    lambda x, h, w: (F.linspace(0, 1 / h, w), F.full((w,), 1 / w), torch.ones(3) / w**0.5),
    lambda x, h, w: F.attention(x[:, None], x[:, None], x[:, None], scale=w**-0.5),
    lambda x, h, w: nnf.scaled_dot_product_attention(x, x, x, scale=1 / w),
    lambda x, h, w: x[:, np.int64(0) :: np.int64(2)],
]


@pytest.mark.parametrize("call", CALLS)
def test_a_model_computes_what_the_code_does_on_tensors(call, tmp_path):
    x = rv.Input("b h w")
    outputs = call(x, *x.shape[1:])
    model = rv.Model(x, outputs)
    inner = rv.Input("b 2*rows columns")
    copies = [reloaded(model, tmp_path), pickle.loads(pickle.dumps(model)), rv.optimize(model)]
    for h, w in [(2, 1), (4, 7), (6, 5)]:
        data = torch.randn(2, h, w) * 3
        expected = call(data, h, w)
        for each in (model, *copies, rv.Model(inner, model(inner))):
            assert_same(each(data), expected)
        sizes = {"b": 2, "h": h, "w": w}
        for y, z in zip(leaves_of(outputs), leaves_of(expected), strict=True):
            assert ([evaluate(n, sizes) for n in y.shape], y.dtype) == (list(z.shape), z.dtype)


def test_any_formula_has_the_value_that_python_gives():
    generator = random.Random(0)
    signs = "add sub mul truediv floordiv mod".split()  # noqa: SIM905

    def draw(depth):
        if depth == 0:
            leaf = generator.choice(["h", "w", 3, 0.1, 2.5])
            return lambda names: names.get(leaf, leaf)
        sign, left, right = getattr(operator, generator.choice(signs)), draw(depth - 1), draw(0)
        return lambda names: sign(left(names), right(names))

    named = dict(zip("hw", rv.Input("h w").shape, strict=True))
    for _ in range(300):
        formula = draw(generator.randint(1, 4))
        sizes = {name: generator.randint(1, 99) for name in "hw"}
        found, expected = evaluate(copy.deepcopy(formula(named)), sizes), formula(sizes)
        assert (found, type(found)) == (expected, type(expected))
        assert eval(str(formula(named)), sizes) == expected


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda x, seq: math.sqrt(seq), r"write seq \*\* 0.5 for math.sqrt"),
        (lambda x, seq: math.sqrt(2 * seq), r"write \(2\*seq\) \*\* 0.5"),
        (lambda x, seq: torch.tensor(seq), r"torch.full\(\(\), seq\) for torch.tensor"),
        (lambda x, seq: int(seq / 2), "// for int"),
        (lambda x, seq: math.floor(seq * 0.3), "not known until the model runs"),
        (lambda x, seq: seq / 2 == 1.5, "not known until the model runs"),
        (lambda x, seq: 2**seq, "multiply the left side by 1.0"),
        (lambda x, seq: x[:, : seq / 2], "divide with //"),
        (lambda x, seq: x.reshape(-1, seq / 2), "divide with //"),
    ],
)
def test_what_needs_the_number_now_is_refused_with_the_way_out(call, says):
    x = rv.Input("b seq")
    with pytest.raises(TypeError, match=says):
        call(x, x.shape[1])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: torch.arange(0, 1, 1 / w),
        lambda x, w: nnf.interpolate(x, scale_factor=w / 80),
    ],
)
def test_a_shape_that_depends_on_a_float_is_never_guessed(call):
    x = rv.Input("b 1 w")
    with pytest.raises(rv.ShapeError, match="no formula"):
        call(x, x.shape[2])


def test_a_float_of_a_size_that_no_input_gives_is_refused():
    x = rv.Input("b")
    with pytest.raises(ValueError, match="1/other, which no input's shape gives"):
        rv.Model(x, x * (1 / rv.Input("other").shape[0]))


def test_a_range_follows_the_models_dtype_and_a_layer_may_scale_by_a_size():
    x = rv.Input("b w")
    scaled = L.Lambda(lambda x: x / math.sqrt(x.shape[1]))(x)
    model = rv.Model(x, scaled + torch.linspace(0, 1, x.shape[1])).double()
    data = torch.randn(2, 7, dtype=torch.float64)
    assert_same(model(data), data / math.sqrt(7) + torch.linspace(0, 1, 7, dtype=torch.float64))


def test_it_compiles_for_any_size():
    x = rv.Input("b w")
    w = x.shape[1]
    model = rv.Model(x, x * w**-0.5 + torch.linspace(-1, 1 / w, w))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="eager")
    for data in (torch.randn(2, 5), torch.randn(3, 8)):
        assert_close(compiled(data), model(data))
