import copy
import json
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L
from ranvier.models.io.safetensors_files import TensorFile, write_tensors
from tests.models.common import (
    EXAMPLES,
    assert_same,
    cnn,
    images,
    language_model,
    nested,
    reloaded,
    roughened,
    snapshot,
    tokens,
    train_a_step,
    trainable,
    vectors,
)

# Every release must open this file. Never write it again.
FIXTURE = Path(__file__).parents[1] / "fixtures" / "adapter_version_1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "adapter.safetensors"


def trained(model, x):
    train_a_step(model, x)
    return model.eval()


def held(path):
    """The file's tensors, apart from the adapters' own."""
    return {name for name in safetensors.torch.load_file(path) if "lora_" not in name}


def replaced(model, **layers):
    return rv.rewrite(model, lambda path, _: layers.get(path))


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
def test_the_base_and_the_file_give_the_tuned_model(make, sample, path):
    base, x = roughened(make()).eval(), sample()
    tuned, before = trained(rv.lora(base, rank=2, alpha=5), x), snapshot(base)
    rv.save_adapter(tuned, path)
    assert held(path) == set()

    random_state = torch.get_rng_state()
    loaded = rv.load_adapter(base, path)
    assert_same(torch.get_rng_state(), random_state)
    assert_same(loaded.state_dict(), tuned.state_dict())
    assert_same(loaded(x), tuned(x))
    assert not torch.allclose(loaded(x), base(x))
    assert trainable(loaded) == trainable(tuned)
    assert_same(base.state_dict(), before)
    assert len(trainable(base)) == len(list(base.parameters()))


def test_each_layer_keeps_its_own_rank_and_alpha(path):
    base, x = nested().eval(), vectors()
    tuned = trained(rv.lora(rv.lora(base, 1, only="encoder", alpha=0.3), 3, only="head"), x)
    rv.save_adapter(tuned, path)
    loaded = rv.load_adapter(base, path)
    assert (loaded.encoder.dense_0.alpha, loaded.head.rank) == (0.3, 3)
    assert_same(loaded(x), tuned(x))


@pytest.mark.parametrize("refrozen", [False, True])
@pytest.mark.parametrize("through", ["memory", "pickle", "file", "adapter"])
def test_whatever_else_was_trained_is_kept(refrozen, through, path, tmp_path):
    base, x = roughened(cnn()).eval(), images()
    tuned = trained(rv.unfreeze(rv.lora(base, 2, only="block"), "head", "stem.1"), x)
    tuned = rv.freeze(tuned) if refrozen else tuned
    if through == "adapter":
        rv.save_adapter(tuned, path)
    again = {
        "memory": lambda: tuned,
        "pickle": lambda: pickle.loads(pickle.dumps(tuned)),
        "file": lambda: reloaded(tuned, tmp_path),
        "adapter": lambda: rv.load_adapter(base, path),
    }
    rv.save_adapter(again[through](), path)
    assert held(path) == {k for k in base.state_dict() if k.startswith(("head", "stem.1"))}
    loaded = rv.load_adapter(base, path)
    assert_same(loaded(x), tuned(x))
    assert trainable(loaded) == trainable(tuned)
    assert (loaded.train().stem[1].training, loaded.block[1].training) == (not refrozen, False)


@pytest.mark.parametrize(("before", "after"), [("float", "half"), ("bfloat16", "float")])
def test_the_smallest_change_by_hand_is_kept_after_a_cast(before, after, path):
    tuned = getattr(rv.lora(getattr(language_model(), before)()), after)()
    table = tuned.table.weight.data
    table[7, 3] = table[7, 3].nextafter(table.new_tensor(9))
    rv.save_adapter(tuned, path)
    assert held(path) == {"table.weight"}


def test_a_layer_replaced_after_lora_is_replaced_again(path):
    base, x = roughened(cnn()).eval(), images()
    changes = {"head": L.Dense(7, activation="tanh"), "stem.2": L.Activation("gelu")}
    tuned = trained(replaced(rv.lora(base, 2, only="stem"), **changes), x)
    rv.save_adapter(tuned, path)
    for given in (base, replaced(base, head=L.Dense(7, activation="tanh"))):
        assert_same(rv.load_adapter(given, path)(x), tuned(x))
    assert base.head.units == 3


def test_a_head_that_was_untied_is_untied_again(path):
    base, x = language_model().eval(), tokens()
    tuned = trained(replaced(rv.lora(base), head=L.Dense(11, bias=False)), x)
    rv.save_adapter(tuned, path)
    assert held(path) == {"head.weight"}
    assert_same(rv.load_adapter(base, path)(x), tuned(x))


def test_added_layers_are_kept_and_must_be_added_to_the_base(path):
    def classifier(body):
        return rv.Sequential("batch 4", body, L.Dropout(0.1), L.Dense(5, name="top"))

    base, x = nested(name="body"), vectors()
    tuned = trained(classifier(rv.lora(base)), x)
    rv.save_adapter(tuned, path)
    assert held(path) == {"top.weight", "top.bias"}
    assert_same(rv.load_adapter(classifier(base).eval(), path)(x), tuned(x))
    with pytest.raises(ValueError, match=r"has no layer body\n.*do the same to the base"):
        rv.load_adapter(base, path)


def test_a_trained_tied_table_stays_tied(path):
    base, x = language_model().eval(), tokens()
    tuned = trained(rv.unfreeze(rv.lora(base), "head"), x)
    rv.save_adapter(tuned, path)
    loaded = rv.load_adapter(base, path)
    assert loaded.head.weight is loaded.table.weight
    assert_same(loaded(x), tuned(x))
    base.head.weight = nn.Parameter(base.head.weight.clone())
    with pytest.raises(ValueError, match="head.weight is not tied, and was tied to table.weight"):
        rv.load_adapter(base, path)


def test_a_layer_at_two_paths_has_one_adapter(path):
    shared, x = L.Dense(4), vectors()
    base = rv.Sequential("batch 4", L.Residual(shared, name="a"), L.Residual(shared, name="b"))
    tuned = trained(rv.lora(base), x)
    rv.save_adapter(tuned, path)
    loaded = rv.load_adapter(base, path)
    assert len(trainable(loaded)) == 2
    assert_same(loaded(x), tuned(x))


def test_a_custom_layer_is_compared_by_its_arguments_and_keeps_its_changed_buffer(path):
    class Centre(rv.Layer):
        def __init__(self, rate):
            super().__init__()
            self.rate, self.mean = rate, rv.Weight((4,), "zeros", buffer=True)

        def forward(self, x):
            return x - self.rate * self.mean

    def make(rate):
        return rv.Sequential("batch 4", Centre(rate), L.Dense(2), seed=0)

    tuned, x = rv.lora(make(0.5)), vectors()
    tuned.centre_0.mean += 3
    rv.save_adapter(tuned, path)
    assert_same(rv.load_adapter(make(0.5), path)(x), tuned(x))
    with pytest.raises(ValueError, match="centre_0 has rate=0.1, and had rate=0.5"):
        rv.load_adapter(make(0.1), path)


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.ModuleList([nn.ModuleDict({"query": nn.Linear(4, 4)})])
        self.first, self.second = nn.Parameter(torch.rand(4)), nn.Parameter(torch.rand(4))
        self.swapped = False

    def forward(self, x):
        gain, shift = (self.second, self.first) if self.swapped else (self.first, self.second)
        return self.layer[0]["query"](x) * gain + shift


@pytest.mark.interop
def test_a_converted_module_takes_its_adapter_until_it_uses_its_weights_otherwise(path):
    module, x = Affine().eval(), vectors()
    tuned = rv.lora(rv.from_torch(module, "batch 4"), 2, only="layer.0.query")
    rv.save_adapter(trained(rv.unfreeze(tuned, "first"), x), path)
    assert held(path) == {"first"}
    base = rv.from_torch(module, "batch 4")
    assert_same(rv.load_adapter(base, path)(x), tuned(x))
    assert_same(rv.load_adapter(rv.quantize(base), path)(x), rv.quantize(tuned)(x))
    module.swapped = True
    with pytest.raises(ValueError, match="is mul, and had other arguments"):
        rv.load_adapter(rv.from_torch(module, "batch 4"), path)


CONVERSIONS = {
    "float32": copy.deepcopy,
    "float64": lambda model: copy.deepcopy(model).double(),
    "float16": lambda model: copy.deepcopy(model).half(),
    "bfloat16": lambda model: copy.deepcopy(model).bfloat16(),
    "int8": rv.quantize,
}


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_converted_base_gives_the_converted_model_and_another_is_refused(convert, path):
    base = roughened(language_model()).eval()
    tuned = trained(rv.unfreeze(rv.lora(base, 2, only="*.q_proj"), "*.up_proj"), tokens())
    for saved in (tuned, convert(tuned)):
        rv.save_adapter(saved, path)
        assert all("up_proj" in name for name in held(path))
        assert_same(rv.load_adapter(convert(base), path).state_dict(), convert(tuned).state_dict())
    x = tokens()
    torch.testing.assert_close(rv.load_adapter(base, path)(x), tuned(x), atol=0.3, rtol=0.1)

    base.block.attention.k_proj.weight.data *= 2
    with pytest.raises(ValueError, match=r"block.attention.k_proj.weight\w* has other values"):
        rv.load_adapter(convert(base), path)


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_an_adapter_trained_on_a_converted_base_fits_the_original(convert, path):
    base = roughened(language_model())
    tuned = trained(rv.lora(convert(base), 2), tokens())
    rv.save_adapter(tuned, path)
    loaded = rv.load_adapter(base, path)
    expected = base.state_dict() | {k: tuned.state_dict()[k].float() for k in trainable(tuned)}
    assert_same({name: loaded.state_dict()[name] for name in expected}, expected)
    base.table.weight.data[3, 3] += 0.5
    with pytest.raises(ValueError, match="table.weight has other values"):
        rv.load_adapter(base, path)


def mlp(features=4, activation="relu", last=torch.sin, slope=0.1, shift=1, extra=()):
    x = rv.Input(("batch", features))
    y = L.Dense(5, activation=activation, name="first")(x)
    y = last(L.Wrap(nn.LeakyReLU(slope), name="wrapped")(L.Lambda(lambda x: 2 * x)(y)) + shift)
    return rv.Model(x, L.Chain(L.Dense(2), *extra, name="head")(y), seed=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": 3}, r"first.weight is \(5, 3\), and was \(5, 4\)"),
        ({"activation": "tanh"}, "first has activation='tanh', and had activation='relu'"),
        ({"last": torch.cos}, "step 4 of the model is cos, and was sin"),
        ({"shift": 2}, "step 3 of the model is add, and had other arguments"),
        ({"slope": 0.2}, "wrapped.module has negative_slope=0.2, and had negative_slope=0.1"),
        ({"extra": [L.LayerNorm()]}, "head has layers="),
    ],
)
def test_another_architecture_is_refused_by_its_first_difference(options, message, path):
    rv.save_adapter(rv.lora(mlp()), path)
    assert_same(rv.load_adapter(mlp(), path)(torch.ones(1, 4)), mlp()(torch.ones(1, 4)))
    with pytest.raises(ValueError, match=f"made for another base\n  {message}"):
        rv.load_adapter(mlp(**options), path)


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
def test_a_saved_base_matches_until_any_of_its_tensors_changes(make, sample, path, tmp_path):
    original = roughened(make())
    rv.save_adapter(rv.lora(original), path)
    base = reloaded(original, tmp_path)
    rv.load_adapter(base, path)
    for name, tensor in reversed([*base.named_parameters()][::3]):
        tensor.data.view(-1)[-1] += 1e-5
        with pytest.raises(ValueError, match=f"{name} has other values$"):
            rv.load_adapter(base, path)


def test_a_base_that_had_no_weights_at_first_must_be_given(path):
    base, tuned = nested().eval(), rv.initialize(rv.lora(nested(device="meta")))
    rv.load_weights(tuned, base.state_dict(), strict=False)
    with pytest.raises(ValueError, match=r"no record of its base.*base="):
        rv.save_adapter(tuned, path)
    rv.save_adapter(trained(tuned, x := vectors()), path, base=base)
    assert held(path) == set()
    assert_same(rv.load_adapter(base, path)(x), tuned(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda path: rv.save_adapter(nested(), path), "no adapter to save"),
        (lambda path: rv.save_adapter(rv.lora(nested(device="meta")), path), "meta device"),
        (lambda path: rv.save_adapter(rv.lora(nested()), "s3://a/b"), "local path"),
        (lambda path: rv.load_adapter(rv.lora(nested()), path), "already has an adapter"),
        (lambda path: rv.load_adapter(nested(device="meta"), path), "load its weights first"),
        (lambda path: rv.load_adapter(path, nested()), "the model comes first"),
        (rv.load, "is an adapter, not a whole model; see rv.load_adapter"),
    ],
)
def test_a_misuse_is_explained_and_leaves_the_file(call, message, path):
    rv.save_adapter(rv.lora(nested()), path)
    content = path.read_bytes()
    with pytest.raises((ValueError, TypeError), match=message):
        call(path)
    assert path.read_bytes() == content


def edited(path, change):
    """Write the file again with right checksums, after `change(document, tensors)`."""
    file = TensorFile(path)
    document, tensors = json.loads(file.metadata["ranvier.adapter"]), dict(file.tensors)
    change(document, tensors)
    write_tensors(path, tensors, {"ranvier.adapter": json.dumps(document)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: rv.save(nested(), p), "is a whole model, not an adapter"),
        (lambda p: torch.save({}, p), "is a torch file"),
        (lambda p: safetensors.torch.save_file({"a": torch.ones(1)}, p), "did not write it"),
        (lambda p: p.write_bytes(p.read_bytes()[:-9]), "truncated"),
        (lambda p: p.write_bytes(p.read_bytes()[:-1] + b"\x01"), "does not match its checksum"),
        (lambda p: p.write_bytes(p.read_bytes().replace(b":8.0", b":9.0")), "checksum"),
        (lambda p: edited(p, lambda d, _: d.update(version=2)), "version 2.*upgrade"),
        (lambda p: edited(p, lambda d, _: d.pop("base")), "description is damaged"),
        (lambda p: edited(p, lambda d, _: d["adapters"]["head"].update(rank=10**12)), "damaged"),
        (lambda p: edited(p, lambda _, t: t.pop("head.lora_b")), "missing: head.lora_b"),
    ],
)
def test_a_file_that_is_no_whole_adapter_is_refused(spoil, message, path):
    rv.save_adapter(rv.lora(base := nested()), path)
    spoil(path)
    with pytest.raises(ValueError, match=message):
        rv.load_adapter(base, path)


def test_a_new_layer_that_the_file_cannot_fill_is_refused_before_it_is_allocated(path):
    base = rv.Sequential("batch 2", L.Dense(2, name="body"), L.Dense(4, name="head"))
    tuned = rv.rewrite(rv.lora(base, only="body"), lambda k, _: L.Dense(3) if k == "head" else None)
    rv.save_adapter(tuned, path)
    edited(path, lambda document, _: document["layers"]["head"]["options"].update(units=10**12))
    with pytest.raises(ValueError, match="more weights than it holds"):
        rv.load_adapter(base, path)


def fixture_base():
    model = rv.Sequential("batch 2", L.Dense(2, name="body"), torch.abs, L.Dense(4, name="head"))
    weights = {"body.weight": torch.tensor([[1.0, 2], [3, 4]]), "body.bias": torch.tensor([5.0, 6])}
    rv.load_weights(model, weights, strict=False)
    return model


@pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)
def test_version_1_opens(convert):
    model = rv.load_adapter(convert(fixture_base()), FIXTURE)
    assert trainable(model) == ["body.lora_a", "body.lora_b", "head.weight", "head.bias"]
    # The body gives [4, 5] and its update 3 * [1, -2] * -1. The new head is [[1, 10]] and [100].
    y = model(torch.tensor([[1.0, -1.0]], dtype=model.body.lora_a.dtype))
    assert y.tolist() == [[pytest.approx(1 + 110 + 100, abs=0.5)]]
