"""Each entry against torch at random sizes: the shapes that it gives, and what it refuses."""

import random
import re
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import ranvier as rv
from ranvier import functional as F
from ranvier.functional.trees.leaves import tensors_in
from ranvier.ops.sizes import specs_of
from ranvier.ops.table import OPERATORS, multiply_adds, operators

from .calls import calls_of, function_named

pytestmark = pytest.mark.filterwarnings("ignore")

ROUNDS = 40
# These need a GPU, or stand for no one function.
NAMES = [
    n for n in OPERATORS if isinstance(n, str) and n not in ("cuda", "pin_memory", "pointwise")
]
ABOUT_VALUES = re.compile("Boolean value|min_val")  # where a tensor stands for a flag or a number


def outcomes(name):
    """Calls that are of the right form, each with torch's result or else its refusal."""
    function, generator = function_named(name), random.Random(name)
    for _ in range(ROUNDS):
        for args in calls_of(name, generator):
            try:
                yield function, args, function(*F.deep_new(args, copy))
            except (RuntimeError, IndexError, ValueError, AssertionError) as error:
                if not ABOUT_VALUES.search(str(error)):
                    yield function, args, error
            except (TypeError, AttributeError):
                pass


def copy(x):
    return x.clone() if torch.is_tensor(x) else x


def spec(x):
    return rv.Spec(x.shape, x.dtype) if torch.is_tensor(x) else x


def described(result, named=None):
    """Shapes and dtypes, with `named` in place of a size that depends on values."""
    return [
        ([n if isinstance(n, int) else named for n in y.shape], y.dtype) for y in tensors_in(result)
    ]


@pytest.mark.parametrize("name", [name for name in NAMES if OPERATORS[name].dtype])
def test_composing_gives_and_refuses_what_torch_does(name):
    agreed = 0
    for function, args, expected in outcomes(name):
        try:
            found = specs_of(function, F.deep_new(args, spec), {})
        except (rv.ShapeError, TypeError, IndexError) as error:
            found = error
        if isinstance(expected, Exception):
            assert found is None or isinstance(found, Exception), (described(args), args, expected)
        elif found is not None and not (name.endswith("softmax") and len(args) == 1):
            assert described(found, ANY) == described(expected), (described(args), args, found)
            agreed += 1
    assert agreed


@pytest.mark.parametrize("name", NAMES)
def test_the_watcher_follows_it(name):
    taken = [(f, args) for f, args, result in outcomes(name) if not isinstance(result, Exception)]
    followed = 0
    for function, args in taken[:20]:
        args = F.deep_new(args, copy)
        with rv.watch(quiet=True) as watcher:
            function(*args)
        assert not watcher.faults, (described(args), args, watcher.faults[0])
        followed += not watcher.unfollowed
    assert followed > len(taken[:20]) / 5 or (taken and name == "pack_padded_sequence")


@pytest.mark.parametrize("name", ["mm", "bmm", "addmm", "baddbmm", "linear", "conv2d"])
def test_the_cost_is_what_torch_counts(name):
    taken = [each for each in outcomes(name) if not isinstance(each[2], Exception)]
    counted = 0
    for function, args, result in taken:
        with FlopCounterMode(display=False) as counter:
            function(*args)
        if counter.get_total_flops():  # it leaves out products with a vector
            assert 2 * multiply_adds(function, args, {}, result) == counter.get_total_flops()
            counted += 1
    assert counted


def test_an_operator_cannot_have_two_entries():
    with pytest.raises(ValueError, match="has an entry already"):
        operators("sum")(lambda: None)


OTHER_SPELLINGS = [
    lambda x: x.to(tensor=torch.ones(5, dtype=torch.float64)),
    lambda x: x.to(int),
    lambda x: x.to(dtype=float),
    lambda x: x.new_zeros(x.shape[0], dtype=int),
    lambda x: torch.zeros_like(x, dtype=bool),
    lambda x: torch.arange(x.shape[0], dtype=float),
    lambda x: torch.full((x.shape[0],), 1j),
    lambda x: torch.full((x.shape[0],), x.shape[0]),
    lambda x: x.sum(np.int64(1)),
    lambda x: torch.einsum("...i->...", x > 0),
    lambda x: torch.einsum("...i,...i->...i", x > 0, x),
    lambda x: torch.einsum("...i,...i->...i", x, x.double()),
]


@pytest.mark.parametrize("call", OTHER_SPELLINGS)
def test_a_less_usual_spelling_composes_and_is_watched(call):
    with rv.watch(quiet=True) as watcher:
        expected = call(torch.randn(6, 4))
    assert not watcher.faults, watcher.faults[0]
    found = call(rv.Input("b 4"))
    assert (found.ndim, found.shape[1:]) == (expected.ndim, expected.shape[1:])
    assert found.dtype is expected.dtype


def test_the_watcher_finds_a_weight_among_keywords_in_any_order():
    weight, bias = torch.randn(4, 4, 3), torch.randn(4)
    with rv.watch(quiet=True) as watcher:
        x = torch.nn.Linear(3, 4)(torch.randn(2, 4, 3))
        torch.conv1d(x, bias=bias, weight=weight)
    assert [finding.rule for finding in watcher.findings] == ["feature-axis"]
