import pytest
import torch
from hypothesis import given, settings, strategies as st

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.runtime.fused import IN_PLACE
from tests.layers.cases import every_case
from tests.layers.test_contract import Subject, leaves
from tests.models.common import (
    EXAMPLES,
    assert_same,
    cnn,
    images,
    names,
    reloaded,
    roughened,
    snapshot,
    vectors,
)


def checked(model, *inputs):
    """The optimized model, once it has agreed with `model` and left it and its inputs alone."""
    before, copies = snapshot(model), [x.clone() for x in inputs]
    fast = rv.optimize(model)
    outputs = fast(*inputs)
    assert_same(list(inputs), copies)
    assert_same(model.state_dict(), before)
    torch.testing.assert_close(outputs, model.eval()(*inputs), atol=1e-4, rtol=1e-4)
    return fast


def kinds(model):
    return [type(module).__name__ for module in model.modules()][1:]


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
def test_it_is_a_model_that_saves_compiles_and_optimizes_again(make, sample, tmp_path):
    x = sample()
    fast = checked(roughened(make()), x)
    assert not {"BatchNorm", "Dropout", "DropPath", "Chain", "Model"} & set(kinds(fast))
    assert_same(reloaded(fast, tmp_path)(x), fast(x))
    torch.testing.assert_close(torch.compile(fast, fullgraph=True, backend="eager")(x), fast(x))
    checked(fast, x)
    checked(rv.quantize(fast), x)
    checked(roughened(rv.lora(make())), x)
    assert "(0 trainable" in str(rv.summary(fast))


@pytest.mark.parametrize("case", every_case(), ids=lambda case: type(case.make()).__name__)
def test_every_layer_agrees(case):
    subject = Subject(case)
    checked(subject.model, *leaves(subject.sample()))


@pytest.mark.parametrize(
    ("pattern", "layer", "channels", "folds"),
    [
        ("3 4", lambda: L.Dense(5), "first", True),
        ("3 5 4", lambda: L.Dense(5, bias=False), "last", True),
        ("3 5 4", lambda: L.Dense(5), "first", False),
        ("3 4 6", lambda: L.Conv(6, 2, groups=2), "first", True),
        ("3 6 4", lambda: L.Conv(5, 2, channels="last"), "last", True),
        ("3 4 6", lambda: L.Conv(5, 2), "last", False),
        ("3 4 6", lambda: L.Conv(5, 2, activation="relu"), "first", False),
        ("3 4 5 5", lambda: L.ConvTranspose(6, 2, groups=2, bias=False), "first", True),
        ("3 4 5 5", lambda: L.DepthwiseConv(2, multiplier=2), "first", True),
        ("3 4 5 5", lambda: L.SeparableConv(6, 2), "first", True),
    ],
)
@pytest.mark.parametrize("affine", [True, False])
def test_batch_norm_folds_where_it_can(pattern, layer, channels, folds, affine, tmp_path):
    model = rv.Sequential(pattern, layer(), L.BatchNorm(channels=channels, affine=affine))
    x = torch.randn([int(size) for size in pattern.split()])
    fast = checked(roughened(model), x)
    assert ("BatchNorm" not in kinds(fast)) == folds
    assert_same(reloaded(fast, tmp_path)(x), fast(x))


@pytest.mark.parametrize("activation", IN_PLACE)
def test_every_in_place_activation_agrees(activation):
    layers = L.Activation(activation), L.Conv(2, 1, activation=activation), L.MaxPool(2)
    model = roughened(rv.Sequential("batch 2 h w", *layers))
    assert "Fused" in kinds(checked(model, 4 * images()))


def test_parallel_projections_are_joined_and_give_contiguous_outputs():
    x = rv.Input("batch 4")
    outputs = L.Dense(2)(x), L.Dense(3, bias=False, activation="relu")(x), L.Dense(5)(x)
    fast = checked(roughened(rv.Model(x, outputs)), vectors())
    assert [tuple(p.shape) for p in fast.parameters()] == [(10, 4), (10,)]
    assert all(y.is_contiguous() for y in fast(vectors()))


def test_attentions_projections_are_joined_and_its_cache_still_works(tmp_path):
    x, cache = rv.Input("b t 8"), (rv.Input("b 2 past 4"), rv.Input("b 2 past 4"))
    model = rv.Model([x, *cache], L.MultiHeadAttention(2, causal=True, rotary=True)(x, cache=cache))
    inputs = torch.randn(3, 2, 8), torch.randn(3, 2, 5, 4), torch.randn(3, 2, 5, 4)
    fast = checked(roughened(model), *inputs)
    assert kinds(fast).count("Dense") == 2
    assert_same(reloaded(fast, tmp_path)(*inputs), fast(*inputs))


def test_an_input_that_may_be_absent_stays_optional():
    x, mask = rv.Input("b t 8"), rv.Input("b t: bool", default=None)
    model, data = rv.Model([x, mask], L.MultiHeadAttention(2)(x, mask=mask)), torch.randn(2, 3, 8)
    checked(model, data)
    checked(model, data, torch.tensor([[True, False, True]] * 2))


def test_small_dense_layers_run_as_one(tmp_path):
    model = rv.Sequential("batch 4", *(L.Dense(4, activation="tanh") for _ in range(20)))
    x = vectors()
    fast = checked(roughened(model), x)
    assert kinds(fast) == ["DenseStack", "DenseStack"]
    assert_same(reloaded(fast, tmp_path)(x), fast(x))
    assert "400" in str(rv.summary(fast))


def test_a_layer_with_a_hook_is_left_as_it_is():
    model = roughened(cnn())
    model.stem[0].register_forward_hook(lambda layer, args, y: y + 1)
    model.block.register_forward_pre_hook(lambda layer, args: (2 * args[0],))
    assert {"stem_0", "block"} <= set(names(checked(model, images())))


def test_requirements_outlive_the_layers_that_they_were_asserted_of():
    x = rv.Input("batch 1 n")
    y = L.Conv(2, 1)(x)
    rv.assert_divisible(y, 4, dim=-1)
    inner = rv.Model(x, L.Activation("relu")(L.BatchNorm()(y)))
    fast = checked(rv.Sequential("b 1 m", L.MaxPool(2), inner), torch.randn(2, 1, 8))
    with pytest.raises(rv.ShapeError, match="m//2 to be a multiple of 4"):
        fast(torch.randn(2, 1, 12))


def test_the_gradient_of_the_input_is_unchanged():
    model, x = roughened(cnn()).eval(), images().requires_grad_()
    gradients = [torch.autograd.grad(m(x).square().sum(), x) for m in (model, rv.optimize(model))]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@settings(max_examples=40)
@given(st.lists(st.tuples(*[st.integers(0, 9)] * 3), min_size=2, max_size=10), st.integers(0, 9))
def test_any_wiring_agrees(calls, extra_output):
    shared, norm = L.Dense(4), L.BatchNorm()
    choices = [
        lambda a, b: L.Dense(4)(a),
        lambda a, b: L.Dense(4, activation="relu")(a),
        lambda a, b: shared(a),
        lambda a, b: norm(a),
        lambda a, b: L.BatchNorm()(a),
        lambda a, b: a.relu(),
        lambda a, b: F.tanh(a),
        lambda a, b: a + b,
        lambda a, b: L.Add()([b, a]),
        lambda a, b: L.Dropout(0.5)(a),
    ]
    values = [rv.Input("batch 4")]
    for choice, a, b in calls:
        values.append(choices[choice](values[-1 - a // 4 % len(values)], values[b % len(values)]))
    model = rv.Model(values[0], (values[-1], values[extra_output % len(values)]))
    checked(roughened(model), vectors())
