import sys

import pytest

from ranvier.cli import main

SOURCE = """\
import ranvier as rv
from torch import nn

class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, tokens, mask=None):
        x = self.table(tokens)
        return x + x.mean(1, keepdim=True)

mixing = nn.Sequential(nn.Linear(4, 8), nn.Softmax(dim=0))
composed = rv.Sequential("batch 4", rv.layers.Dense(2))
"""
TOKENS, MASK = "batch seq: int64", "batch seq: bool"


@pytest.fixture
def diagnose(tmp_path, monkeypatch, capsys):
    (tmp_path / "diagnosed.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda name, *rest: (main(["diagnose", f"diagnosed:{name}", *rest]), *capsys.readouterr())
    sys.modules.pop("diagnosed", None)


def test_a_healthy_model_passes_and_what_was_skipped_is_named(diagnose):
    status, out, _ = diagnose("Pooled", TOKENS)
    assert (status, out.splitlines()[0]) == (0, "No findings.")
    assert "no --mask was given" in out
    assert diagnose("composed")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["--causal"], "[future-leak]"),
        (["--causal", "tokens"], "[future-leak]"),
        ([MASK, "--mask", "1"], "padd"),
        (["--keyword", "mask", MASK, "--mask", "mask"], "padd"),
    ],
)
def test_a_leak_fails_with_its_line(diagnose, arguments, word):
    status, out, _ = diagnose("Pooled", TOKENS, *arguments)
    assert status == 1
    assert "diagnosed.py:11: [" in out.splitlines()[0]
    assert word in out.partition("Passed")[0]


def test_a_layer_without_a_line_is_placed_in_the_model(diagnose):
    status, out, _ = diagnose("mixing", "batch 4")
    assert status == 1
    assert out.startswith("diagnosed:mixing: [mixed-samples]")
    assert "test_diagnose_command" not in out


def test_a_model_that_fails_gets_its_traceback_and_note(diagnose):
    status, out, err = diagnose("mixing", "batch 5")
    assert (status, out) == (1, "")
    assert "Traceback" in err and "in_features=5" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs an input"),
        (["batch seq)"], "bad pattern"),
        (["--causal", TOKENS], "after the patterns"),
        ([TOKENS, "--casual"], "unrecognized arguments: --casual"),
        ([TOKENS, "--mask", "3"], "--mask 3 is none of the input tensors"),
    ],
)
def test_bad_arguments_are_named(diagnose, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        diagnose("Pooled", *arguments)
    assert message in capsys.readouterr().err


def test_patterns_may_follow_an_option(diagnose):
    for arguments in (["--mask", "1", TOKENS, MASK], [TOKENS, "--mask", "1", MASK]):
        assert "diagnosed.py:11: [padding-leak]" in diagnose("Pooled", *arguments)[1]


def test_a_report_names_the_commands_options(diagnose):
    _, out, _ = diagnose("mixing", "4 batch 4", "--batch-dim", "1")
    assert "axis 1; --batch-dim sets it" in out
