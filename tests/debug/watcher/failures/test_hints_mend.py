"""A hint that names a call is applied, at random sizes, and must leave nothing to report."""

import contextlib
import random
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ranvier as rv
from tests.debug.watcher.programs import dense, embedded, heads, maps

CASES = []


def hinted(pattern, wrong="x"):
    """`program(fix, a, b, c, d)` makes its mistake with `wrong`, and takes a hint as its `fix`."""

    def register(program):
        CASES.append(pytest.param(program, pattern, wrong, id=program.__name__))

    return register


METHOD = r"((?:permute|transpose|flatten|unsqueeze|squeeze|view|movedim)\([-\d, ]*\))"


def applied(fix, x):
    return x if fix == "x" else eval(f"x{'.' * (fix[0] != '[')}{fix}")


@hinted(METHOD)
def channels_last(fix, a, b, c, d):
    nn.Conv2d(d, 2, 1)(applied(fix, torch.randn(a, b, c, d)))


@hinted(METHOD)
def channels_first(fix, a, b, c, d):
    nn.Linear(b, 2)(applied(fix, nn.Conv2d(2, b, 1)(torch.randn(a, 2, c, d))))


@hinted(METHOD)
def features_in_a_batch_norm(fix, a, b, c, d):
    nn.BatchNorm1d(c)(applied(fix, embedded(a, b, c)))


@hinted(METHOD)
def no_flatten(fix, a, b, c, d):
    nn.Linear(b * c * d, 2)(applied(fix, torch.randn(a, b, c, d)))


@hinted(METHOD)
def no_channel_axis(fix, a, b, c, d):
    nn.Conv2d(1, 2, 1)(applied(fix, torch.randn(a, b, c)))


@hinted(METHOD)
def one_feature(fix, a, b, c, d):
    nn.Linear(1, 2)(applied(fix, torch.randn(a)))


@hinted(METHOD)
def untransposed_keys(fix, a, b, c, d):
    torch.randn(a, b, c) @ applied(fix, torch.randn(a, d, c))


@hinted(METHOD)
def classes_last(fix, a, b, c, d):
    F.cross_entropy(applied(fix, dense(torch.randn(a, b, c))), torch.randint(c, (a, b)))


@hinted(METHOD)
def classes_last_among_several_axes(fix, a, b, c, d):
    F.cross_entropy(applied(fix, dense(torch.randn(a, b, c, d))), torch.randint(d, (a, b, c)))


@hinted(METHOD)
def column_of_predictions(fix, a, b, c, d):
    F.mse_loss(applied(fix, dense(torch.randn(a, b), 1)), torch.randn(a))


@hinted(METHOD)
def prediction_of_a_much_higher_rank(fix, a, b, c, d):
    (applied(fix, dense(torch.randn(a, 1, 1, b), 1)) - torch.randn(a, 1)).square().mean()


@hinted(METHOD)
def features_as_positions(fix, a, b, c, d):
    nn.Conv1d(b, 2, 2)(applied(fix, embedded(a, b, b)))


@hinted(METHOD)
def channel_vector_on_the_width(fix, a, b, c, d):
    nn.Conv2d(2, b, 1)(torch.randn(a, 2, c, b)) + applied(fix, nn.Parameter(torch.ones(b)))


@hinted(METHOD, "view(a, c, d, b)")
def view_for_a_permute(fix, a, b, c, d):
    x = applied(fix.replace("a, c, d, b", f"{a}, {c}, {d}, {b}"), maps(a, b, c, d))
    assert dense(x).shape == (a, c, d, b)


@hinted(r"with (\[.*\])")
def vector_for_each_sample(fix, a, b, c, d):
    torch.randn(a, b, c, d) * applied(fix, torch.randn(a, c))


@hinted(r"mask(\[.*\])")
def padding_mask(fix, a, b, c, d):
    x = heads(embedded(a, b, 2 * c))
    F.scaled_dot_product_attention(x, x, x, applied(fix, torch.ones(a, b, dtype=torch.bool)))


@hinted(r"(keepdim=True)", "keepdim=False")
def reduction_without_keepdim(fix, a, b, c, d):
    x = torch.rand(a, b)
    x / x.sum(1, **eval(f"dict({fix})"))


@hinted(r"(dim=-?\d)", "dim=0")
def joined_along_the_batch(fix, a, b, c, d):
    torch.cat([embedded(a, b, c), embedded(a, b, d)], **eval(f"dict({fix})"))


@hinted(r"(dim=-?\d)", "dim=0")
def joined_along_the_batch_before_a_layer(fix, a, b, c, d):
    x = embedded(a, b, c)
    nn.Linear(2 * c, 2)(torch.cat([x, x], **eval(f"dict({fix})")))


@hinted(r"(in_features=\d+)", "in_features=999")
def width(fix, a, b, c, d):
    nn.Linear(out_features=2, **eval(f"dict({fix})"))(torch.randn(a, b, c).flatten(1))


@hinted(r"(batch_first=\w+)", "batch_first=False")
def time_first_layer(fix, a, b, c, d):
    x = torch.randn(a, b, c)
    rv.assert_shape(x, "batch time features")
    nn.LSTM(c, d, **eval(f"dict({fix})"))(x)


@hinted(r"add (table\[.*\])", "table[: x.size(1), 0]")
def time_first_table(fix, a, b, c, d):
    x, table = embedded(a, b, 2 * c), torch.randn(20, 1, 2 * c)  # noqa: F841
    nn.TransformerEncoderLayer(2 * c, 2, d)(x + eval(fix))


def findings(program, *args):
    with contextlib.suppress(Exception), warnings.catch_warnings(), rv.watch(quiet=True) as watcher:
        warnings.simplefilter("ignore")
        program(*args)
    assert not watcher.faults, watcher.faults[0]
    return watcher.findings


@pytest.mark.parametrize(("program", "pattern", "wrong"), CASES)
def test_applying_the_hint_mends_the_mistake(program, pattern, wrong):
    rng = random.Random(0)
    for _ in range(4):
        sizes = rng.sample([3, 4, 5, 6, 7, 8], 4)
        finding, *_ = findings(program, wrong, *sizes)
        fix = re.search(pattern, finding.message.rpartition("hint: ")[2])
        assert fix, finding.message
        program(fix[1], *sizes)
        assert findings(program, fix[1], *sizes) == [], (sizes, finding.message)
