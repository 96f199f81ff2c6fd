"""What a newcomer is likely to write gets an error that gives the fix."""

import pytest
import torch

import ranvier as rv
from ranvier import functional as F, layers as L


@pytest.mark.parametrize(
    ("given", "fix"),
    [
        ("swish", "'silu'"),
        ("hardswish", "'hard_silu'"),
        ("hard-swish", "'hard_silu'"),
        ("LeakyReLU", "'leaky_relu'"),
        ("gelu_new", "'gelu_tanh'"),
        ("identity", "'linear'"),
        ("prelu", "L.PReLU"),
        ("swiglu", "gated=True"),
    ],
)
def test_another_librarys_activation_name_points_to_ours(given, fix):
    with pytest.raises(ValueError, match=fix):
        L.Dense(4, activation=given)


def test_dense_on_one_number_a_sample_asks_for_a_feature_axis():
    with pytest.raises(rv.ShapeError, match=r"\[:, None\]"):
        L.Dense(8)(rv.Input("batch"))
    with pytest.raises(rv.ShapeError, match=r"\[:, None\]"):
        rv.build(L.Dense(8), "batch 1")(torch.ones(5))


def test_a_skip_joined_along_the_wrong_axis_is_told_the_right_one():
    x = rv.Input("batch 3 h w")
    skip, down = L.Conv(4, 1)(x), L.Conv(8, 3, stride=2, padding=1)(x)
    with pytest.raises(rv.ShapeError, match="dim=1"):
        L.Concatenate(-1)([L.Resize(scale=2)(down), skip])
    with pytest.raises(rv.ShapeError) as raised:
        L.Concatenate(-1)([down, skip])
    assert "dim=1" not in str(raised.value)


def test_timesteps_are_pointed_to_sinusoids():
    with pytest.raises(rv.ShapeError, match=r"F\.sinusoids"):
        L.SinusoidalPositions()(rv.Input("batch: int64"))


def test_the_contexts_mask_is_pointed_to_its_own_argument():
    attentions = [L.MultiHeadAttention(2) for _ in range(2)]
    block = L.TransformerBlock(attentions[0], L.FeedForward(8), cross_attention=attentions[1])
    x, context = rv.Input("batch t 4"), rv.Input("batch s 4")
    with pytest.raises(rv.ShapeError, match="context_mask="):
        block(x, context, mask=rv.Input("batch s: bool"))
    rv.build(block, x, context)
    with pytest.raises(rv.ShapeError, match="context_mask="):
        block(torch.ones(1, 2, 4), torch.ones(1, 3, 4), mask=torch.ones(1, 3, dtype=torch.bool))


def test_what_is_no_tensor_is_named():
    x = rv.Input("batch seq 4")
    with pytest.raises(TypeError, match="only tensors in the list, got a float"):
        L.Add()([x, 1.0])
    with pytest.raises(TypeError, match="boolean tensor, not a list"):
        L.MultiHeadAttention(2)(x, mask=[True])


@pytest.mark.parametrize("after", [lambda: L.GRU(4), lambda: L.GlobalAvgPool(channels="last")])
def test_a_layer_that_needs_a_sequence_is_told_what_dropped_it(after):
    with pytest.raises(rv.ShapeError, match=r"lstm_0 gives only its last step.*return_sequences"):
        rv.Sequential("b t 3", L.LSTM(4, return_sequences=False), L.Dropout(0.1), after())


@pytest.mark.parametrize("hold", [lambda layers: layers, lambda layers: [L.Chain(*layers)]])
def test_a_layer_that_was_repeated_by_mistake_says_that_it_is_shared(hold):
    with pytest.raises(rv.ShapeError, match=r"shared, and was already called on \(b, 3\)"):
        rv.Sequential("b 3", *hold([L.Dense(5)] * 2))


def test_control_characters_in_a_name_are_escaped():
    with pytest.raises(rv.ShapeError) as caught:
        rv.build(L.Dense(2, name="red\x1b[31m\nline"), "b 3")(rv.Input("b 4"))
    assert str(caught.value).startswith(r"red\x1b[31m\nline, Dense(2): expected 3")


@pytest.mark.parametrize(
    ("call", "shape", "order"),
    [
        (lambda x: F.dense(x, torch.ones(4, 3)), (2, 3, 5), (0, 2, 1)),
        (lambda x: F.dense(x, torch.ones(4, 3)), (2, 5, 3, 6), (0, 1, 3, 2)),
        (lambda x: F.conv(x, torch.ones(4, 3, 1, 1)), (2, 5, 6, 3), (0, 3, 1, 2)),
        (lambda x: F.conv(x, torch.ones(4, 3, 1, 1), channels="last"), (2, 3, 5, 6), (0, 2, 3, 1)),
    ],
)
def test_the_hint_for_a_misplaced_axis_gives_a_permute_that_works(call, shape, order):
    with pytest.raises(rv.ShapeError) as caught:
        call(torch.ones(shape))
    assert caught.value.hint.endswith(f".permute{order}")
    assert 4 in call(torch.ones(shape).permute(order)).shape
