import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ranvier as rv
from ranvier import layers as L
from tests.models.common import (
    assert_same,
    cnn,
    images,
    language_model,
    nested,
    roughened,
    snapshot,
    tokens,
)


def shards(weights, folder):
    names = list(weights)
    where = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(names)}
    for file in set(where.values()):
        save_file({name: weights[name] for name in names if where[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    return folder


SOURCES = {
    "dict": lambda weights, folder: weights,
    "safetensors": lambda weights, folder: save_file(weights, folder / "w") or folder / "w",
    "torch": lambda weights, folder: torch.save(weights, folder / "w") or str(folder / "w"),
    "shards": shards,
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_source_fills_a_real_or_meta_model(source, device, tmp_path):
    trained, model, x = roughened(cnn()).eval(), cnn(device=device).eval(), images()
    parameters = list(model.parameters())
    assert rv.load_weights(model, SOURCES[source](trained.state_dict(), tmp_path)) == ([], [])
    assert_same(model(x), trained(x))
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert model.head.weight.data_ptr() != trained.head.weight.data_ptr()


def test_a_torch_module_keeps_its_own_dtype():
    source, target = nn.Linear(3, 2), nn.Linear(3, 2, device="meta", dtype=torch.float64)
    rv.load_weights(target, source.state_dict())
    assert_same(target.weight, source.weight.double())


@pytest.mark.parametrize("absent", ["table.weight", "head.weight"])
def test_a_tied_weight_loads_under_either_name_and_stays_tied(absent):
    trained, model, x = language_model(), language_model(device="meta"), tokens()
    rv.load_weights(model, {k: v for k, v in trained.state_dict().items() if k != absent})
    assert model.head.weight is model.table.weight
    assert_same(model(x), trained(x))


def test_a_tied_weight_with_two_values_is_refused():
    weights = snapshot(language_model())
    weights["head.weight"] += 1
    with pytest.raises(ValueError, match="different values: table.weight and head.weight"):
        rv.load_weights(language_model(), weights)


def test_every_misfit_is_listed_and_nothing_changes():
    model, weights = nested(), snapshot(roughened(nested()))
    before = snapshot(model)
    weights["head.weight"] = weights["head.weight"].T
    weights["haed.bias"] = weights.pop("head.bias")
    weights["encoder.dense_0.bias"] = torch.zeros(6, dtype=torch.int8)
    weights["encoder.batch_norm_0.bias"] = [0.0] * 6
    with pytest.raises(ValueError) as caught:
        rv.load_weights(model, weights)
    assert str(caught.value).splitlines()[1:] == [
        "  wrong dtype: encoder.dense_0.bias is int8, but the model's is float32",
        "  not a tensor: encoder.batch_norm_0.bias is of type list",
        "  wrong shape: head.weight is (6, 2), but the model's is (2, 6); it would fit transposed",
        "  missing: head.bias (2,)",
        "  extra: haed.bias (2,)",
    ]
    assert_same(model.state_dict(), before)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_a_wrappers_prefix_is_pointed_out_and_convert_removes_it(prefix, strict):
    model, trained = nested(), nested()
    weights = {prefix + name: value for name, value in trained.state_dict().items()}
    with pytest.raises(ValueError, match=f"stored names have the prefix '{prefix}'"):
        rv.load_weights(model, weights, strict=strict)
    rv.load_weights(model, weights, convert=lambda w: {k.removeprefix(prefix): w[k] for k in w})
    assert_same(model.state_dict(), trained.state_dict())


def test_weights_inside_a_checkpoint_are_pointed_out():
    with pytest.raises(ValueError, match="the weights are under 'model'"):
        rv.load_weights(nested(), {"model": nested().state_dict(), "epoch": 3})


def test_without_strict_a_meta_model_draws_what_is_missing_from_its_seed():
    trained, model = language_model(), language_model(seed=1, device="meta")
    weights = {k: v for k, v in trained.state_dict().items() if "q_proj.weight" not in k}
    unmatched = rv.load_weights(model, weights | {"other": torch.ones(1)}, strict=False)
    assert unmatched == (["block.attention.q_proj.weight"], ["other"])
    assert_same(model.table.weight, trained.table.weight)
    drawn = language_model(seed=1).block.attention.q_proj.weight
    assert_same(model.block.attention.q_proj.weight, drawn)


def test_a_meta_tensor_that_nothing_can_fill_is_refused():
    module = nn.Linear(2, 2, device="meta")
    module.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match="table is on the meta device"):
        rv.load_weights(module, nn.Linear(2, 2).state_dict())
    assert module.weight.is_meta


def test_a_models_own_tensors_can_be_swapped():
    model = rv.Sequential("batch 2", L.Dense(2, bias=False), L.Dense(2, bias=False))
    first, second = snapshot(model).values()
    own = model.state_dict()
    rv.load_weights(model, dict(zip(own, reversed(own.values()), strict=True)))
    assert_same(list(model.state_dict().values()), [second, first])


def test_a_modules_extra_state_is_handed_to_it():
    class Counter(nn.Module):
        count = 0

        def get_extra_state(self):
            return torch.tensor(self.count)

        def set_extra_state(self, state):
            self.count = int(state)

    counter = Counter()
    rv.load_weights(counter, {"_extra_state": torch.tensor(7)})
    assert counter.count == 7


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("write", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_a_pickle_is_never_run(write, tmp_path):
    write({"weight": Touch(tmp_path / "ran")}, tmp_path / "w")
    with pytest.raises(ValueError, match="unpickled|not a safetensors file"):
        rv.load_weights(nested(), tmp_path / "w")
    assert not (tmp_path / "ran").exists()


def test_an_index_cannot_reach_outside_its_folder(tmp_path):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(ValueError, match="outside its own folder"):
        rv.load_weights(nested(), tmp_path)


def test_an_unbuilt_layer_names_build():
    with pytest.raises(ValueError, match="rv.build"):
        rv.load_weights(nn.Sequential(L.Dense(2)), {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.safetensors.index.json", "m.safetensors.index.fp16.json"])
def test_an_index_is_found_among_the_files_that_macos_adds(name, encoding, tmp_path):
    trained, model = roughened(nested()), nested()
    index = shards(trained.state_dict(), tmp_path) / "model.safetensors.index.json"
    (tmp_path / name).write_text(index.read_text(), encoding)
    index.unlink()
    for path in list(tmp_path.iterdir()):
        path.with_name(f"._{path.name}").write_bytes(b"attributes")
    rv.load_weights(model, tmp_path)
    assert_same(model.state_dict(), trained.state_dict())


def test_a_folder_with_two_variants_is_not_guessed_at(tmp_path):
    index = shards(nested().state_dict(), tmp_path) / "model.safetensors.index.json"
    index.rename(tmp_path / "model.safetensors.index.fp16.json")
    save_file(nested().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="holds model.*fp16.json, model.safetensors; pass"):
        rv.load_weights(nested(), tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"weight_map": {},\n}', "not valid JSON.*line [23]"),
        ("[]", "has no weight_map"),
        ('{"weight_map": {"a": null}}', "gives None for a"),
        ('{"weight_map": {"a": "gone.safetensors"}}', "'gone.safetensors', which is not beside"),
        ('{"weight_map": {"a": "part-0.safetensors"}}', "which does not hold it"),
    ],
)
def test_a_bad_index_says_what_is_wrong(text, message, tmp_path):
    (shards(nested().state_dict(), tmp_path) / "model.safetensors.index.json").write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        rv.load_weights(nested(), tmp_path, strict=False)


def holding(tensor):
    module = nn.Module()
    module.register_buffer("x", tensor)
    return module


@pytest.mark.parametrize(
    ("fits", "overflows", "source", "target"),
    [
        (-65519.0, -65520.0, torch.float32, torch.float16),
        (65280.0, 65536.0, torch.bfloat16, torch.float16),
        (3e38, 4e38, torch.float64, torch.float32),
        (3e38, 3.4e38, torch.float32, torch.bfloat16),
        (448.0, 500.0, torch.float32, torch.float8_e4m3fn),
        (3e38j, 4e38j, torch.complex128, torch.complex64),
        (127, 128, torch.int64, torch.int8),
        (0, -1, torch.int8, torch.uint8),
        (1, 2, torch.uint8, torch.bool),
    ],
)
def test_a_value_that_the_models_dtype_cannot_hold_is_refused(fits, overflows, source, target):
    module, good = holding(torch.zeros(1, dtype=target)), torch.tensor([fits], dtype=source)
    rv.load_weights(module, {"x": good})
    with pytest.raises(ValueError, match="out of range: x holds"):
        rv.load_weights(module, {"x": torch.tensor([overflows], dtype=source)})
    assert module.x.tolist() == good.to(target).tolist()


def test_a_stored_infinity_is_kept_and_hides_no_overflow():
    module = holding(torch.zeros(2).half())
    rv.load_weights(module, {"x": torch.tensor([-torch.inf, 1])})
    assert module.x.tolist() == [-torch.inf, 1]
    with pytest.raises(ValueError, match="holds 100000.0"):
        rv.load_weights(module, {"x": torch.tensor([torch.nan, 1e5])})


def with_old_names(device="cpu"):
    linear = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    model = nn.Sequential(linear, nn.BatchNorm1d(3), nn.LSTM(3, 2))
    model[1].num_batches_tracked += 5
    stored = {name: x + 1 for name, x in model.state_dict().items() if "batches" not in name}
    for old, new in (("weight_g", "original0"), ("weight_v", "original1")):
        stored[f"0.{old}"] = stored.pop(f"0.parametrizations.weight.{new}")
    return model.to(device), stored


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("source", SOURCES)
def test_old_names_load_as_they_do_in_torch(source, device, tmp_path):
    (model, _), (expected, stored) = with_old_names(device), with_old_names()
    expected.load_state_dict(stored)
    expected[1].num_batches_tracked *= device == "cpu"
    assert rv.load_weights(model, SOURCES[source](stored, tmp_path)) == ([], [])
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("change", [{"other": torch.ones(1)}, {"0.weight_g": torch.ones(7, 1)}])
def test_old_names_that_do_not_fit_change_nothing(change):
    (model, stored), x = with_old_names(), torch.randn(4, 3)
    before = model.eval()(x)
    with pytest.raises(ValueError, match="extra: other|size mismatch"):
        rv.load_weights(model, stored | change)
    assert_same(model(x), before)


def test_a_count_that_torch_would_fill_in_is_no_match_of_names():
    with pytest.raises(ValueError, match="missing: weight"):
        rv.load_weights(nn.BatchNorm1d(2), {"other": torch.ones(2)}, strict=False)


class Doubled(nn.Linear):
    """Version 1 stored half of the weight."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) == 1:
            state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize(("cls", "factor"), [(nn.Linear, 2), (Doubled, 1)])
def test_a_module_is_told_the_version_of_a_torch_file(cls, factor, tmp_path):
    stored, model = cls(2, 2), Doubled(2, 2)
    rv.load_weights(model, SOURCES["torch"](stored.state_dict(), tmp_path))
    assert_same(model.weight, factor * stored.weight)
