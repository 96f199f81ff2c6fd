import json
import pickle

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ranvier as rv
from ranvier import layers as L

from .common import assert_same, cnn, images, language_model, nested, roughened, snapshot, tokens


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
