"""Turns small PyTorch programs into tests of the watcher."""

import inspect
import re
import warnings

import pytest
import torch
from torch import nn

import ranvier as rv

# Batch, length and width: all different, all equal, and each way of dividing or matching.
SIZES = [(3, 5, 12), (4, 4, 4), (2, 8, 4), (2, 4, 8), (8, 2, 8), (4, 16, 16), (1, 4, 4)]


def watched(program, *args, **options):
    """The findings from a program that must run to its end."""
    with rv.watch(quiet=True, **options) as watcher, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program(*args)
    assert not watcher.faults, watcher.faults[0]
    return watcher.findings


def check_finding(program, findings, rule, patterns):
    lines, first = inspect.getsourcelines(program)
    marked = {first + i for i, line in enumerate(lines) if line.rstrip().endswith("# here")}
    assert [finding.rule for finding in findings] == [rule], "\n".join(map(str, findings))
    (finding,) = findings
    assert finding.file == program.__code__.co_filename
    lines = [finding.line] + [line for _, line in finding.causes[:3]] * (rule == "error")
    assert marked & set(lines), f"{finding}\n{finding.causes}"
    for pattern in patterns:
        assert re.search(pattern, finding.message), str(finding)


def mistake(rule, *patterns):
    """A program of one flag. Wrong, it gives one finding, at `# here`. Right, it gives none."""

    def as_test(program):
        def test():
            assert not (found := watched(program, False)), str(found[0])
            check_finding(program, watched(program, True), rule, patterns)

        return test

    return as_test


def failure(*patterns):
    """Like `mistake`, for a program that raises: the exception gains a note and nothing else."""

    def as_test(program):
        def test():
            assert not (found := watched(program, False)), str(found[0])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                with pytest.raises(Exception) as plain:
                    program(True)
                with pytest.raises(plain.type) as raised, rv.watch(quiet=True) as watcher:
                    program(True)
            assert not watcher.faults, watcher.faults[0]
            assert (raised.type, str(raised.value)) == (plain.type, str(plain.value))
            errors = [finding for finding in watcher.findings if finding.rule == "error"]
            check_finding(program, errors, "error", patterns)
            (note,) = raised.value.__notes__
            assert errors[0].message.endswith(note.removeprefix("ranvier: "))

        return test

    return as_test


def valid(program):
    """A correct program of a batch, a length and a width. It gives no finding at any `SIZES`."""

    def test():
        for sizes in SIZES:
            assert not (found := watched(program, *sizes)), f"at {sizes}: {found[0]}"

    return test


def dense(x, units=None):
    return nn.Linear(x.shape[-1], units or x.shape[-1])(x)


def embedded(batch, length, width):
    return nn.Embedding(11, width)(torch.randint(11, (batch, length)))


def heads(x, count=2):
    return dense(x).unflatten(-1, (count, -1)).transpose(1, 2)


def maps(batch, channels, height, width=None):
    return nn.Conv2d(3, channels, 3, padding=1)(torch.randn(batch, 3, height, width or height))


def classify(x, classes=3):
    """End with a loss that takes every axis but the last for samples."""
    logits = dense(x, classes).reshape(-1, classes)
    nn.functional.cross_entropy(logits, torch.randint(classes, logits.shape[:1])).backward()
