"""A real process, killed again and again, ends with the weights of one that was left alone."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.interop


def train_until(folder, *points):
    """Each run is a process of its own, so all have the same threads and round alike."""
    command = [sys.executable, "-m", "tests.training.killed_script", folder, *points]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    lines = result.stdout.splitlines()
    statuses = [-signal.SIGKILL] * (len(points) - 1) + [0]
    assert [int(line.split()[0]) for line in lines] == statuses, result.stderr
    assert [".partial" in line for line in lines] == [":" in p and "step" not in p for p in points]
    return torch.load(folder / "result.pt", weights_only=True)


def test_sigkill_during_steps_and_writes(tmp_path):
    points = ["write:1", "step:3", "write:8", "rename:3", "prune:2", "step:4", "write:3", "finish"]
    weights, history = train_until(tmp_path / "cut", *points)
    expected, whole_history = train_until(tmp_path / "whole", "finish")
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert history == whole_history
