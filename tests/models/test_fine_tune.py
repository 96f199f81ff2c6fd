import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import ranvier as rv
from examples import fashion_mnist, fine_tune, resnet

from .common import assert_same

pytestmark = [
    pytest.mark.pretrained,
    pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs Fashion-MNIST"),
]

SLICE = ["--train", "256", "--test", "100", "--size", "32", "--epochs", "1", "--every", "3"]


def kill_after_a_checkpoint(folder):
    command = [sys.executable, "-m", "examples.fine_tune", folder, *SLICE]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        while not list(folder.glob("checkpoints/step-*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    return [path.name for path in folder.glob("checkpoints/step-*")]


def test_a_killed_run_resumes_and_every_shipped_form_predicts_the_same(tmp_path):
    assert not any("step-00000008" in name for name in kill_after_a_checkpoint(tmp_path / "killed"))
    logits = fine_tune.main([str(tmp_path / "killed"), *SLICE])
    for form in logits.values():
        torch.testing.assert_close(form, logits["trained"], atol=1e-3, rtol=1e-4)
        assert torch.equal(form.argmax(1), logits["trained"].argmax(1))

    training, (_, labels) = fashion_mnist.load()
    assert rv.functional.accuracy(logits["ONNX"], labels[:100]) > 0.3
    resumed = rv.load(tmp_path / "killed" / "model.safetensors")
    whole = fine_tune.train(fine_tune.parse([str(tmp_path / "whole"), *SLICE]), training)
    assert_same(resumed.state_dict(), whole.state_dict())
    body, published = resumed.model_0.state_dict(), resnet.pretrained().state_dict()
    assert_same(body, {name: published[name] for name in body})
