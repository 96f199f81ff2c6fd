"""A real process, killed again and again, ends with the weights of one that was left alone."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from .test_checkpoints import Noisy, attempt

pytestmark = pytest.mark.interop


def test_sigkill_during_steps_and_writes(tmp_path):
    points = ["write:1", "step:3", "write:8", "rename:3", "prune:2", "step:4", "write:3", "finish"]
    command = [sys.executable, "-m", "tests.training.killed_script", tmp_path / "cut", *points]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    lines = result.stdout.splitlines()
    assert [int(line.split()[0]) for line in lines] == [-signal.SIGKILL] * 7 + [0], result.stderr
    assert [".partial" in line for line in lines] == [":" in p and "step" not in p for p in points]

    expected, history = attempt(tmp_path / "whole", data=Noisy(), epochs=4, seed=5)
    weights, resumed = torch.load(tmp_path / "cut" / "result.pt", weights_only=True)
    torch.testing.assert_close(weights, expected.state_dict(), rtol=0, atol=0)
    assert resumed == dict(history)
