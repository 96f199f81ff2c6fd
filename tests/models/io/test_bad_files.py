"""A file that asked for too much and got it would make these tests hang or run out of memory."""

import copy
import json
import sys

import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ranvier as rv
from ranvier import layers as L
from ranvier.models.io.safetensors_files import write_tensors
from tests.models.common import language_model, nested

HUGE = 2**40


class File:
    """A saved model, to be changed and loaded with checksums that match."""

    def __init__(self, model, folder):
        self.path = folder / "model.safetensors"
        rv.save(model, self.path)
        with safe_open(self.path, "pt") as file:
            self.document = json.loads(file.metadata()["ranvier"])
        self.tensors = {name: tensor.clone() for name, tensor in load_file(self.path).items()}
        self.layers, self.model = self.document["layers"], self.document["layers"][-1]

    def load(self, text=None):
        write_tensors(self.path, self.tensors, {"ranvier": text or json.dumps(self.document)})
        return rv.load(self.path)

    def call(self, function, *args, results=1):
        step = {"function": function, "args": args, "kwargs": {}, "results": results}
        self.model["steps"].append(step | {"site": ["model.py", 1]})


@pytest.fixture
def file(tmp_path):
    return File(rv.Sequential("batch n 4", L.Dense(2)), tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file(file, kept):
    file.path.write_bytes(file.path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated, or is not a safetensors file"):
        rv.load(file.path)


def test_a_flipped_bit_anywhere_is_refused(file):
    whole = file.path.read_bytes()
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        file.path.write_bytes(damaged)
        with pytest.raises(ValueError, match="model.safetensors"):
            rv.load(file.path)


def test_every_reader_of_a_weight_checks_it(file):
    file.path.write_bytes(file.path.read_bytes()[:-4] + bytes(4))
    message = "damaged.*dense_0.weight does not match its checksum"
    with pytest.raises(ValueError, match=message):
        rv.load(file.path)
    model = rv.load(file.path, device="meta")
    with pytest.raises(ValueError, match=message):
        rv.load_weights(model, file.path)
    rv.load_weights(model, load_file(file.path))
    assert model.dense_0.weight[-1, -1] == 0


def test_a_constant_is_checked_on_the_meta_device_too(tmp_path):
    x = rv.Input("batch 4")
    path = File(rv.Model(x, x + torch.ones(4)), tmp_path).path
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(ValueError, match="constant_0 does not match"):
        rv.load(path, device="meta")


def test_a_file_that_lost_its_checksums(file):
    save_file(file.tensors, file.path, {"ranvier": json.dumps(file.document)})
    with pytest.raises(ValueError, match="checksums are missing"):
        rv.load(file.path)


@pytest.mark.parametrize("write", [torch.save, save_file])
def test_a_file_of_weights_points_to_load_weights(write, tmp_path):
    write(nested().state_dict(), tmp_path / "file")
    with pytest.raises(ValueError, match="rv.load_weights"):
        rv.load(tmp_path / "file")


def test_a_newer_version(file):
    with pytest.raises(ValueError, match="version 3, and this release reads up to 2; upgrade"):
        file.load('{"version": 3}')


@pytest.mark.parametrize(
    "text", ["{", "[]", "[" * 100_000, " " * (2**24 + 1)], ids=["cut", "list", "deep", "long"]
)
def test_a_description_that_is_not_one(file, text):
    with pytest.raises(ValueError, match="cannot load"):
        file.load(text)


def test_claimed_sizes_are_checked_before_allocating(file):
    file.layers[0]["arguments"]["units"] = HUGE
    with pytest.raises(ValueError, match=rf"weight \({HUGE}, 4\), but the tensor is \(2, 4\)"):
        file.load()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("dense_0.bias"), "needs dense_0.bias"),
        (lambda tensors: tensors.update(other=torch.ones(1)), "no place for other"),
        (lambda t: t.update({"dense_0.bias": torch.ones(2).long()}), "cannot be int64"),
    ],
)
def test_tensors_that_do_not_match(file, change, message):
    change(file.tensors)
    with pytest.raises(ValueError, match=message):
        file.load()


@pytest.mark.parametrize("name", ["this.s", "torch.load", "torch.from_file", "operator.call"])
def test_nothing_that_a_file_names_is_imported_or_called(file, name):
    file.call(name, {"value": 0})
    with pytest.raises(ValueError, match="which a file may not name"):
        file.load()
    file.layers[0]["arguments"]["activation"] = {"function": name}
    with pytest.raises(ValueError, match="no value that this release knows"):
        file.load()
    for cls in (name, "Lambda"):
        file.layers[0]["class"] = cls
        with pytest.raises(ValueError, match="which this release lacks"):
            file.load()
    assert "this" not in sys.modules


@pytest.mark.parametrize("args", [(10, HUGE), ([{"value": 0}], HUGE), ({"size": "n"}, HUGE)])
@pytest.mark.parametrize("function", ["operator.pow", "operator.mul"])
def test_an_operator_never_does_pythons_own_arithmetic(file, function, args):
    file.call(function, *args)
    with pytest.raises(ValueError, match="depends on no input|given no tensor"):
        file.load()


@pytest.mark.parametrize(
    "call",
    [
        ("torch.Tensor.split", 1, 0),
        ("torch.chunk", HUGE),
        ("torch.unbind",),
        ("ranvier.split", HUGE, 0),
    ],
)
def test_too_many_parts(file, call):
    file.model["inputs"][0]["axes"][0] = HUGE
    file.call(call[0], {"value": 0}, *call[1:])
    with pytest.raises(ValueError, match="10,000"):
        file.load()


def power_tower(height):
    return {"arithmetic": [2.0, "**", power_tower(height - 1)]} if height else {"size": "n"}


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ({"arithmetic": [{"size": "n"}, "**", HUGE]}, "is an integer"),
        ({"arithmetic": [HUGE, "**", {"size": "n"}]}, "is an integer"),
        ({"arithmetic": [[0], "*", {"size": "n"}]}, "not arithmetic on named sizes"),
        ({"arithmetic": [2.0, "**", HUGE]}, "not arithmetic on named sizes"),
        ({"arithmetic": [{"size": "n"}, "<<", HUGE]}, "no value that this release knows"),
        (power_tower(101), "limit of 100"),
    ],
)
def test_arithmetic_that_could_grow_without_end(file, formula, message):
    file.call("operator.mul", {"value": 0}, formula)
    with pytest.raises(ValueError, match=message):
        file.load()


def test_a_float_that_is_too_large_fails_at_once(file):
    file.call("operator.mul", {"value": 1}, power_tower(100))
    file.model["outputs"] = {"value": 2}
    with pytest.raises(OverflowError):
        file.load()(torch.ones(1, 3, 4))


@pytest.mark.parametrize("place", [["m", 0, 0], ["m", 0, 5], ["m", 3, 0], ["m"], [[], 0, 1]])
def test_a_new_size_that_is_a_formula_or_is_nowhere(file, place):
    file.call("torch.flatten", {"value": 0}, 0, 1)
    file.model["steps"][-1]["new_sizes"] = [place]
    with pytest.raises(ValueError, match="cannot load"):
        file.load()


def test_too_many_steps(file):
    file.model["steps"] = [{}] * 100_001
    with pytest.raises(ValueError, match="limit of 100,000"):
        file.load()


@pytest.mark.parametrize(("width", "message"), [(1, "nesting"), (2, "steps and layers")])
def test_nesting_that_is_deep_or_multiplies(tmp_path, width, message):
    file = File(rv.Sequential("batch 4", L.Chain()), tmp_path)
    for index in range(60):
        layers = {"layers": [{"layer": index}] * width}
        file.layers.insert(-1, file.layers[0] | {"arguments": layers})
    with pytest.raises(ValueError, match=message):
        file.load()


def test_a_layer_that_holds_itself(file):
    file.layers[0]["arguments"]["activation"] = {"layer": 0}
    with pytest.raises(ValueError, match="does not come before it"):
        file.load()


def test_a_formula_that_multiplies_out_exponentially(file):
    formula = "*".join(f"(a{i}+b{i})" for i in range(40))
    file.model["inputs"][0]["axes"][1] = formula
    with pytest.raises(ValueError, match="terms in a formula"):
        file.load()


@pytest.mark.parametrize("size", ["n+1", "n", 2])
def test_sizes_that_square_at_every_step(file, size):
    file.model["inputs"][0]["axes"][1] = size
    for value in range(1, 200, 2):
        file.call("torch.einsum", "bid,bjd->bijd", {"value": value}, {"value": value})
        file.call("torch.flatten", {"value": value + 1}, 1, 2)
    with pytest.raises(ValueError, match="past the limit"):
        file.load()


def places(tree, path=()):
    items = (
        tree.items() if isinstance(tree, dict) else enumerate(tree) if type(tree) is list else ()
    )
    return [path, *(place for key, item in items for place in places(item, (*path, key)))]


def test_any_damage_gives_a_value_error_or_a_model(tmp_path):
    file = File(rv.lora(language_model()), tmp_path)
    whole = file.document
    junk = [None, True, -1, 0, HUGE, 1.5, "", "x", [], [HUGE], {}, {"layer": 0}, {"value": 0}]

    @settings(max_examples=30)
    @given(st.sampled_from(places(whole)[1:]), st.sampled_from(junk))
    def damage(path, value):
        parent = file.document = copy.deepcopy(whole)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = value
        try:
            assert isinstance(file.load(), rv.Model)
        except ValueError as error:
            assert "model.safetensors" in str(error)

    damage()
