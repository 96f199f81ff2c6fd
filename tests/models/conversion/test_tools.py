"""Everything that takes a model works on a converted one, and on stock torch layers."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L
from ranvier.models.io import allowlist
from ranvier.models.io.safetensors_files import write_tensors
from tests.models.conversion.common import Classifier, Net, assert_same, reloaded

FIXTURE = Path(__file__).parent.parent / "fixtures" / "version_2_converted.safetensors"


@pytest.fixture(scope="module")
def converted():
    torch.manual_seed(0)
    net = Classifier()
    net(torch.randn(4, 3, 5, 5))  # moves the running statistics
    return net.eval(), rv.from_torch(net, "batch 3 h w")


@pytest.fixture
def pair(converted):
    return copy.deepcopy(converted)


@pytest.fixture
def x():
    return torch.randn(2, 3, 4, 6, generator=torch.Generator().manual_seed(1))


def test_a_loaded_model_has_the_same_members(pair, x, tmp_path):
    net, model = pair
    loaded = reloaded(model, tmp_path)
    assert repr(loaded) == repr(model) and list(loaded.state_dict()) == list(net.state_dict())
    assert_same(loaded, net, x)
    assert rv.load_weights(Classifier(), tmp_path / "model.safetensors") == ([], [])
    assert rv.load(tmp_path / "model.safetensors", device="meta").spare.is_meta


def test_the_saved_converted_model_still_opens(x):
    model, net, stored = rv.load(FIXTURE), Classifier(), load_file(FIXTURE)
    rv.load_weights(net, FIXTURE)
    net.scale, net.shift = stored["ranvier.buffer.scale"], stored["ranvier.buffer.tensor_0"]
    assert_close(
        rv.cut(model, after="blocks.0")(x), net.eval().blocks[0](rv.cut(model, after="stem")(x))
    )
    assert_same(model, net, x)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m["weights"][0].__setitem__(0, "stem.__class__"), "stem.__class__"),
        (lambda m: m["members"]["modules"].pop(0), "stem, which is not among its members"),
        (lambda m: m["members"]["modules"].append(["loop", {"same": 99}]), "damaged"),
        (lambda m: m["members"]["tensors"].append(["forward", "buffer", [], "int8"]), "damaged"),
    ],
)
def test_a_damaged_tree_of_members_is_refused(damage, message, tmp_path):
    with safe_open(FIXTURE, "pt") as file:
        document = json.loads(file.metadata()["ranvier"])
    damage(document["layers"][-1])
    write_tensors(tmp_path / "bad", load_file(FIXTURE), {"ranvier": json.dumps(document)})
    with pytest.raises(ValueError, match=message):
        rv.load(tmp_path / "bad")


def test_lora_and_quantize_keep_the_other_members(pair, x, tmp_path):
    net, model = pair
    tuned = rv.lora(model, rank=2, only="*.conv")
    assert [name for name, p in tuned.named_parameters() if p.requires_grad] == [
        f"blocks.{block}.conv.lora_{side}" for block in "01" for side in "ab"
    ]
    nn.init.normal_(tuned.blocks[0].conv.lora_b)
    merged = rv.merge_lora(reloaded(tuned, tmp_path))
    assert list(merged.state_dict()) == list(net.state_dict())
    net.load_state_dict(merged.state_dict())
    assert_close(tuned(x), net(x))
    rv.save_adapter(tuned, tmp_path / "adapter")
    assert_close(rv.load_adapter(reloaded(model, tmp_path), tmp_path / "adapter")(x), tuned(x))
    small = reloaded(rv.quantize(model), tmp_path)
    assert small.head[0].weight_int8.dtype == torch.int8
    assert_close(small(x), model(x), atol=0.02, rtol=0)


def test_cut_stops_at_a_layer_or_at_a_module_that_became_steps(pair, x, tmp_path):
    net, model = pair
    seen = {}
    net.blocks[0].register_forward_hook(lambda _, args, y: seen.update(block=y))
    net.head.register_forward_hook(lambda _, args, y: seen.update(features=args[0]))
    net(x)
    first = reloaded(rv.cut(reloaded(model, tmp_path), after="blocks.0"), tmp_path)
    assert_close(first(x), seen["block"])
    assert {key.partition(".")[0] for key in first.state_dict()} == {"mean", "stem", "blocks"}
    nested = rv.Sequential("batch 3 h w", model).eval()
    assert_close(reloaded(rv.cut(nested, before="model_0.head"), tmp_path)(x), seen["features"])


def test_rewrite_replaces_layers_and_whole_modules(pair, x, tmp_path):
    net, model = pair
    changes = {
        "blocks.0.relu": lambda _: nn.Tanh(),
        "blocks.0": lambda block: [block, L.Activation("sigmoid")],
        "blocks.1": lambda _: [],
        "head": lambda _: L.Dense(5),
    }
    new = reloaded(
        rv.rewrite(model, lambda path, m: changes.get(path, lambda _: None)(m)), tmp_path
    )
    net.blocks[0].relu, net.blocks[1], net.head = nn.Tanh(), nn.Sigmoid(), nn.Linear(4, 5)
    net.load_state_dict(new.state_dict())
    assert_close(new(x), net(x))


def test_a_layer_whose_weight_is_read_directly_is_not_changed_behind_the_reader():
    net = Net(
        lambda self, x: self.last(self.norm(self.first(x)) @ self.first.weight),
        first=nn.Linear(4, 3),
        norm=nn.BatchNorm1d(3),
        last=nn.Linear(4, 2),
    )
    x = torch.randn(5, 4)
    net(3 * x)
    model = rv.from_torch(net.eval(), "batch 4")
    assert_close(rv.optimize(model)(x), net(x))
    assert not hasattr(rv.lora(model).first, "lora_a")
    with pytest.raises(ValueError, match="also reads first.weight directly"):
        rv.rewrite(model, lambda path, _: L.Dense(3) if path == "first" else None)


def test_optimize_folds_the_norms_and_drops_what_only_trains(pair, x, tmp_path):
    net, model = pair
    for given in (model, rv.Sequential("batch 3 h w", model), rv.Sequential("batch 3 h w", net)):
        fast = reloaded(rv.optimize(given), tmp_path)
        assert not any(isinstance(m, L.BatchNorm | L.Dropout | L.Wrap) for m in fast.modules())
        assert_close(fast(x), net(x))


def test_summary_and_diagram_list_the_layers_and_bare_weights(pair):
    net, model = pair
    table = rv.summary(model)
    assert (
        table.error is None and table.multiply_adds == rv.summary(net, "batch 3 h w").multiply_adds
    )
    rows = {row.name: row for row in table.rows}
    assert rows["blocks.1.conv"].parameters == 144 and rows["blocks.1"].parameters == 4
    assert rows["unused"].marks == ("not called",)
    assert "blocks.0.gain" in rv.diagram(model).mermaid


def test_a_container_says_that_it_is_not_called(pair, x):
    _, model = pair
    with pytest.raises(TypeError, match="Block cannot be called.*rv.cut"):
        model.blocks[0](x)
    with pytest.warns(UserWarning, match="will not run"):
        model.blocks[0].register_forward_hook(print)
    before = model(x)
    model.head.add_module("1", nn.ReLU())
    assert not torch.equal(model(x), before)


def test_stock_modules_in_a_sequential_are_saved_as_they_are(tmp_path):
    block = nn.Sequential(nn.Conv1d(3, 4, 3, bias=False), nn.BatchNorm1d(4), nn.LeakyReLU(0.3))
    model = rv.Sequential("b 3 t", block, L.Chain(nn.AdaptiveMaxPool1d(2), nn.Flatten()))
    loaded = reloaded(model, tmp_path)
    assert repr(loaded) == repr(model)
    assert_same(loaded, model, torch.randn(2, 3, 6))
    block[2].forward = torch.tanh
    with pytest.raises(ValueError, match="another forward"):
        rv.save(model, tmp_path / "other")


def example_of(cls):
    name, layer = cls.__name__, nn.TransformerEncoderLayer(4, 2, 8, 0.2, "gelu", norm_first=True)
    given = {
        "Bilinear": (2, 3, 4, False),
        "Unflatten": (1, (2, 2)),
        "Fold": (4, 2),
        "Threshold": (1, 2),
        "TransformerEncoder": (layer, 2, nn.LayerNorm(4), False),
        "Transformer": (4, 2, 1, 2, 8),
        "TransformerDecoder": (nn.TransformerDecoderLayer(4, 2, 8, bias=False), 2),
        "Sequential": (nn.ReLU(),),
        "RNN": (2, 3, 2, "relu"),
        "GroupNorm": (2, 4, 0.1, False),
    }
    for args in (given.get(name, ()), (4,), (4, 2), (4, 2, 3)):
        try:
            return cls(*args)
        except (TypeError, ValueError):
            continue
    raise AssertionError(name)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_every_stock_module_that_a_file_may_name_is_rebuilt(tmp_path):
    class Holder(rv.Layer):
        def __init__(self, modules):
            super().__init__()
            self.held = nn.ModuleList(modules)

        def forward(self, x):
            return x + 1

    model = rv.Sequential("b", Holder([*map(example_of, allowlist.torch_modules().values())]))
    loaded = reloaded(model, tmp_path, classes=[Holder])
    assert repr(loaded) == repr(model)
    assert_close(loaded.state_dict(), model.state_dict())


def test_optimize_says_what_it_could_not_open():
    def forward(self, x):
        y = self.linear(x)
        return y if y.sum() > 0 else -y

    branching = L.Wrap(Net(forward, linear=nn.Linear(4, 4)), output_shape=lambda x: x, name="sign")
    clipping = Net(lambda self, x: self.linear(x)[:3], linear=nn.Linear(4, 4))
    clipping = L.Wrap(clipping, output_shape=lambda x: (rv.shapes.Dim.named("n"), 4), name="top")
    model, x = rv.Sequential("b 4", nn.Linear(4, 4), branching, clipping), torch.randn(2, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(rv.optimize(model)(x), model(x))
    first, second = (str(warning.message) for warning in caught)
    assert "could not open sign" in first and "values, at test_tools.py" in first
    assert "could not open top" in second and "at least 3" in second


def test_an_adapter_tells_its_base_by_its_constants_and_not_by_its_axis_names(tmp_path):
    def base(theta, pattern):
        torch.manual_seed(0)
        rates = nn.Buffer(theta ** -torch.linspace(0, 1, 4), persistent=False)
        net = Net(
            lambda self, x: self.linear(x * self.rates).view(len(x), -1) / x.size(1),
            linear=nn.Linear(4, 4),
            rates=rates,
        )
        return rv.from_torch(net, pattern)

    path, x = tmp_path / "adapter.safetensors", torch.randn(2, 3, 4)
    tuned = rv.lora(base(100, "batch seq 4"))
    nn.init.ones_(tuned.linear.lora_b)
    rv.save_adapter(tuned, path)
    assert_close(rv.load_adapter(base(100, "n length 4"), path)(x), tuned(x))
    assert rv.load_adapter(base(100, "batch seq 4").bfloat16(), path).rates.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="another base\n  rates has other values"):
        rv.load_adapter(base(5000, "batch seq 4"), path)


def test_lora_adapts_the_feed_forward_layers_of_a_stock_encoder_layer():
    net, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), torch.randn(2, 3, 4)
    tuned = rv.lora(rv.from_torch(net, x), rank=1)
    trainable = {name.split(".")[0] for name, p in tuned.named_parameters() if p.requires_grad}
    assert trainable == {"linear1", "linear2"}
    with torch.no_grad():
        net.linear1.weight += tuned.linear1.lora_b.normal_() @ tuned.linear1.lora_a
        assert_close(tuned(x), net(x))
