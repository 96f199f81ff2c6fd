"""Every release must open `fixtures/version_1.safetensors`. Never write that file again.

It holds nested models: one for each layer, one for each rewrite, and one of operations. Beside it
are inputs, and the outputs that the model gave for them before it was saved.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ranvier as rv
from ranvier import functional as F

FILE = Path(__file__).parents[1] / "fixtures" / "version_1.safetensors"


@pytest.fixture(scope="module")
def model():
    return rv.load(FILE)


def test_it_gives_the_outputs_that_it_gave(model):
    stored = load_file(FILE.with_stem("version_1_calls"))
    inputs = {k.removeprefix("input."): v for k, v in stored.items() if k.startswith("input.")}
    outputs = F.deep_flatten(model(inputs))[0]
    expected = {path: stored[f"output.{index}"] for index, path in enumerate(outputs)}
    assert len(inputs) + len(outputs) == len(stored)
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=1e-4)


def test_it_has_its_ties_frozen_state_and_requirements(model):
    assert model.quantized.head.weight_int8 is model.quantized.table.weight_int8
    assert model.adapted.head.lora_a.requires_grad
    assert not model.adapted.head.weight.requires_grad
    assert not model.adapted.stem[1].train().training
    with pytest.raises(rv.ShapeError, match="needs seq to be a multiple of 3"):
        model.operations(torch.ones(1, 4, 4))


def test_a_fresh_process_loads_a_model_without_unpickling_or_its_code(tmp_path):
    x = rv.Input("batch 4")
    model = rv.Model(x, x * rv.layers.Dense(4, activation="gelu")(x))
    rv.save(model, tmp_path / "file")
    script = """if True:
        import sys, torch, ranvier
        sys.addaudithook(lambda event, _: event != "pickle.find_class" or sys.exit(event))
        print(ranvier.load("file")(torch.ones(1, 4)).tolist())
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout.strip() == str(model(torch.ones(1, 4)).tolist())
