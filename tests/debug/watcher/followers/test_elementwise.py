"""The watcher follows any elementwise function, and says what it could not follow."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as nnf

import ranvier as rv
from ranvier.ops import table

pytestmark = pytest.mark.filterwarnings("ignore")

# These are private, or pass the experiment for some arguments without being elementwise.
ONLY_BY_CHANCE = (
    "^_|copy|atleast|sym_|dequant|block_|chain_|slice_|loss|entropy|kl_div|isin$|sorted"
)


def is_elementwise(function, count):
    """By experiment: on a matrix it gives what it gives on each of its values alone."""
    operands = torch.linspace(0.1, 0.9, 6 * count).flip(0).view(count, 2, 3)
    try:
        whole = function(*operands.clone())
        alone = [function(*each.clone().view(count, 1, 1)) for each in operands.flatten(1).T]
        alone = torch.stack(alone).view(2, 3)
        return whole.shape == (2, 3) and torch.allclose(
            whole.double(), alone.double(), equal_nan=True
        )
    except Exception:
        return False


def elementwise_functions():
    overridable = torch.overrides.get_overridable_functions()
    for space in (torch, torch.special, nnf):
        for function in overridable[space]:
            name = function.__name__
            if not re.search(ONLY_BY_CHANCE, name):
                count = next((n for n in (1, 2, 3) if is_elementwise(function, n)), None)
                if count:
                    yield function, count


def test_every_elementwise_function_is_followed():
    functions, lost = list(elementwise_functions()), []
    for function, count in functions:
        counts = torch.rand(2, 3)
        with rv.watch(quiet=True) as watcher:
            function(*(counts.clone() for _ in range(count)))
        if watcher.unfollowed or watcher.faults:
            lost.append(function.__name__)
    assert len(functions) > 150
    assert not lost, " ".join(lost)


@pytest.mark.parametrize("function", [torch.arctan, torch.sinc, torch.special.ndtr, torch.deg2rad])
def test_the_mistake_is_reported(function):
    with rv.watch(quiet=True) as watcher:
        errors = nn.Linear(3, 1)(torch.randn(6, 3)) - torch.randn(6)
        function(errors).mean()
    assert [finding.rule for finding in watcher.findings] == ["broadcast"]


def test_trying_an_unknown_function_changes_nothing():
    assert "poisson" not in table.OPERATORS and "sinc" not in table.OPERATORS

    def draw():
        torch.manual_seed(0)
        return torch.poisson(torch.full((4,), 9.0)).div(20).sinc_(), torch.rand(1)

    expected = draw()
    with rv.watch(quiet=True):
        torch.testing.assert_close(draw(), expected)


def test_what_it_could_not_follow_is_recorded_with_its_line():
    with rv.watch(quiet=True) as watcher:
        torch.fft.fft(torch.randn(2, 4).sin())
    assert list(watcher.unfollowed) == ["fft"]
    assert watcher.unfollowed["fft"][0] == __file__
