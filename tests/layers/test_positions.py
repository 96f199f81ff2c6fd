import math

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L


def test_sinusoids_alternate_or_put_the_sines_first():
    waves = [math.sin(2.5), math.cos(2.5), math.sin(0.25), math.cos(0.25)]
    time, expected = torch.tensor(2.5), torch.tensor(waves)
    assert_close(F.sinusoids(time, 4, base=100), expected)
    assert_close(F.sinusoids(time, 4, base=100, interleaved=False), expected[[0, 2, 1, 3]])


def test_interleaved_rotation_turns_neighbours_at_the_given_frequencies():
    x, frequencies = torch.randn(2, 3, 5, 6), [0.5, 0.125]
    turns = torch.polar(torch.tensor(1.0), torch.arange(5)[:, None] * torch.tensor(frequencies))
    turned = torch.view_as_real(torch.complex(x[..., 0:4:2], x[..., 1:4:2]) * turns).flatten(-2)
    y = L.Rotary(frequencies, features=4, interleaved=True)(x)
    assert_close(y, torch.cat([turned, x[..., 4:]], -1))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (L.SinusoidalPositions, (2, 5, 4)),
        (lambda: L.LearnedPositions(5), (2, 5, 4)),
        (L.Rotary, (2, 2, 5, 4)),
    ],
)
@pytest.mark.parametrize("first", [2, 4])
def test_a_start_or_positions_continue_a_sequence(make, shape, first):
    x, positions = torch.randn(shape), torch.arange(first, 5)
    layer = rv.build(make(), x)
    rest, expected = x[..., first:, :], layer(x)[..., first:, :]
    assert_close(layer(rest, start=first), expected)
    assert_close(layer(rest, positions), expected)
    assert_close(layer(rest, positions.expand(2, -1)), expected)


def test_far_positions_stay_exact_in_bfloat16():
    x = torch.ones(1, 1, 2, 8)
    for function, given in ((F.rotary, x), (F.sinusoidal_positions, x[0])):
        halves = function(given.bfloat16(), start=4001)
        assert_close(halves.float(), function(given, start=4001), atol=0.02, rtol=0)


def test_a_step_decoded_in_inference_mode_can_then_be_trained():
    x = torch.ones(1, 1, 1, 2, requires_grad=True)
    with torch.inference_mode():
        F.rotary(x, start=3)
    F.rotary(x, start=3)[..., 0].backward()
    assert_close(x.grad.flatten(), torch.tensor([math.cos(3), -math.sin(3)]))


def test_a_model_refuses_at_its_entry_a_sequence_longer_than_its_table():
    model = rv.Sequential("batch seq 4", L.LearnedPositions(6, name="table"))
    assert model(torch.ones(1, 6, 4)).shape == (1, 6, 4)
    with pytest.raises(rv.ShapeError, match="(?s)seq.*table"):
        model(torch.ones(1, 7, 4))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: F.rotary(x, base=[1.0]), "4 features need 2 frequencies"),
        (lambda x: F.rotary(x, features=6), "cannot rotate 6"),
        (lambda x: F.rotary(x, base=0), "positive number"),
        (lambda x: F.rotary(x, torch.arange(2)), r"positions to be \(seq,\) = \(3,\)"),
        (lambda x: F.rotary(x, torch.ones(1, 3).bool()), "cumsum"),
        (lambda x: F.learned_positions(x[0], torch.eye(4), start=-3), "negative"),
    ],
)
def test_a_mistake_is_refused(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(torch.ones(1, 1, 3, 4))


def test_sinusoids_of_integers_take_a_dtype_which_may_follow_the_model():
    time = torch.tensor([999])
    expected = torch.tensor([[math.sin(999), math.cos(999)]], dtype=torch.float64)
    assert_close(F.sinusoids(time, 2, dtype=torch.float64), expected)
    t, x = rv.Input("batch: int64"), rv.Input("batch 2")
    model = rv.Model([t, x], x + F.sinusoids(t, 2, dtype=x.dtype)).bfloat16()
    assert_close(model(time, torch.zeros(1, 2).bfloat16()), expected.bfloat16())
    assert_close(rv.Model(t, F.sinusoids(t, 2)).double()(time), expected)
    with pytest.raises(TypeError, match="floating"):
        F.sinusoids(time, 2, dtype=torch.int64)
