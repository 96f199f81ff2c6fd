import dataclasses
import inspect
import json
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as T

import ranvier as rv
from ranvier import functional as F, initializers, layers as L
from ranvier.models.io import allowlist as vocabulary
from ranvier.models.io.arguments import _parameters
from ranvier.ops.table import OPERATORS, plain_name
from tests.layers.cases import every_case
from tests.layers.test_contract import Subject, leaves
from tests.models.common import (
    EXAMPLES,
    assert_same,
    cnn,
    images,
    language_model,
    nested,
    reloaded,
    roughened,
    tokens,
    trainable,
    vectors,
)


def description(path):
    with safetensors.safe_open(path, "pt") as file:
        return json.loads(file.metadata()["ranvier"])


@pytest.mark.parametrize("case", every_case(), ids=lambda case: type(case.make()).__name__)
def test_every_layer_comes_back_or_is_refused_for_holding_code(case, tmp_path):
    subject = Subject(case)
    model, x = subject.model, leaves(subject.sample())
    model(*x)  # what a call leaves behind is no reason to refuse
    try:
        loaded = reloaded(model, tmp_path)
    except ValueError as error:
        foreign = [m for m in model.modules() if type(m).__name__ not in vocabulary.layers()][1:]
        assert foreign or "holds the function <lambda>" in str(error)
        assert "load_weights" in str(error)
        assert not list(tmp_path.iterdir())
        return
    assert_same(loaded(*x), model(*x))
    assert_same(loaded.state_dict(), model.state_dict())
    assert list(map(str, loaded._graph.requirements)) == list(map(str, model._graph.requirements))
    assert_same(
        rv.initialize(loaded, seed=1).state_dict(), rv.initialize(model, seed=1).state_dict()
    )


OPERATIONS = [
    lambda x: (2 - x) * x[:, -1:] / 3 + (x > 0) ** 2,
    lambda x: x[..., None, ::2] @ torch.ones(2, 3) * np.float32(2),
    lambda x: torch.ones(4) + x,
    lambda x: x.reshape(x.shape[0], -1)[:, -x.shape[1] :],
    lambda x: x.masked_fill(x < 0, -torch.inf).softmax(-1).nan_to_num(),
    lambda x: x + torch.arange(x.shape[1])[:, None] + torch.zeros((x.shape[0], 1, 4)),
    lambda x: torch.einsum("btd,bsd->bts", x, x).tril(),
    lambda x: torch.cat(x.chunk(2, -1)[::-1], dim=1).to(torch.float64),
    lambda x: x.mT.contiguous(memory_format=torch.contiguous_format).view(x.shape[0], -1),
    lambda x: x.max(1),
    lambda x: OrderedDict(a=[x.sum()], b={1: x.unbind(-1), "none": None}),
    lambda x: T.pad(T.gelu(x, approximate="tanh"), (1, 2)).topk(2).values,
    lambda x: F.logsumexp(F.leaky_relu(x, negative_slope=0.3), 1) * 1j,
]


@pytest.mark.parametrize("function", OPERATIONS)
def test_operations_come_back(function, tmp_path):
    x, data = rv.Input("batch seq 4"), torch.randn(2, 3, 4)
    loaded = reloaded(rv.Model(x, function(x)), tmp_path)
    assert type(loaded(data)) is type(function(data))
    assert_same(loaded(data), function(data))


def test_every_operation_with_a_shape_rule_can_be_saved():
    savable = {plain_name(f) for f in vocabulary.operations().values()}
    savable |= {entry.alone for name, entry in OPERATORS.items() if name in savable}
    assert {name for name, entry in OPERATORS.items() if entry.dtype} - savable == set()


@pytest.mark.parametrize(("make", "sample"), EXAMPLES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_names_dtypes_modes_and_frozen_state_come_back(make, sample, dtype, tmp_path):
    model, x = rv.freeze(roughened(make(seed=5)).to(dtype).eval(), "*.bias"), sample()
    model.head.train()
    x = x.to(dtype) if x.is_floating_point() else x
    state = torch.get_rng_state()
    loaded = reloaded(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(loaded(x), model(x))
    assert_same(loaded.state_dict(), model.state_dict())
    assert (repr(loaded).count("\n"), loaded.seed) == (repr(model).count("\n"), 5)
    assert trainable(loaded) == trainable(model)
    assert [m.training for m in loaded.modules()] == [m.training for m in model.modules()]


def test_saving_what_was_loaded_gives_the_same_description(tmp_path):
    rv.save(reloaded(rv.lora(language_model()), tmp_path), tmp_path / "again")
    assert description(tmp_path / "again") == description(tmp_path / "model.safetensors")


def test_ties_and_sharing_come_back_and_are_stored_once(tmp_path):
    x, shared = rv.Input("batch 4"), L.Dense(4, name="shared")
    inner = rv.Sequential("n 4", shared, name="inner")
    model = rv.Model(x, L.Dense(4, name="tied")(inner(inner(shared(x)))))
    model.tied.weight = shared.weight
    loaded, data = reloaded(model, tmp_path), vectors()
    assert loaded.inner.shared is loaded.shared
    assert loaded.tied.weight is loaded.shared.weight
    assert_same(loaded(data), model(data))
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert set(stored) == {"shared.weight", "shared.bias", "tied.bias"}


def test_a_saved_model_is_also_a_file_of_weights(tmp_path):
    trained, model, x = language_model(), language_model(device="meta"), tokens()
    rv.save(trained, tmp_path / "file")
    rv.load_weights(model, tmp_path / "file")
    assert_same(model(x), trained(x))


def test_transposed_and_overlapping_weights_are_saved(tmp_path):
    model = rv.Sequential("batch 4", L.Dense(4), L.Dense(4))
    model.dense_1.weight = nn.Parameter(model.dense_0.weight.data.T)
    model.dense_1.bias = nn.Parameter(model.dense_0.weight.data[0])
    assert_same(reloaded(model, tmp_path).state_dict(), model.state_dict())


def test_inputs_come_back_with_their_keywords_and_defaults(tmp_path):
    x, gain = rv.Input("batch _ d=4"), rv.Input("4", default=torch.arange(4.0))
    shift = rv.Input("batch 1 1: int", name="shift", default=2)
    model = rv.Model({"x": x, "more": (gain, shift)}, (x * gain + shift).reshape(x.shape[1], -1))
    loaded, data = reloaded(model, tmp_path), torch.randn(2, 3, 4)
    assert_same(loaded(x=data), (data * torch.arange(4) + 2).reshape(3, -1))
    ones = torch.ones(2, 1, 1, dtype=torch.int32)
    assert_same(loaded({"x": data}, shift=ones), model({"x": data}, shift=ones))


@pytest.mark.parametrize("size", [(8, 3), (7, 4), (2, 4)])
def test_a_broken_requirement_reads_as_it_did(size, tmp_path):
    x = rv.Input("batch 1 h w", name="image")
    rv.assert_divisible(x, 2, dim=-1)
    y = L.Conv(1, 3, activation="relu")(x + L.ConvTranspose(1, 2, stride=2)(L.MaxPool(2)(x)))
    model, messages = rv.Model(x, y), []
    for each in (model, reloaded(model, tmp_path)):
        with pytest.raises(rv.ShapeError) as caught:
            each(torch.ones(1, 1, *size))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_arguments_are_stored_by_name_with_their_defaults(tmp_path):
    rv.save(rv.Sequential("b 2 9", L.SeparableConv(3, 2, bias_init="normal")), tmp_path / "file")
    arguments = description(tmp_path / "file")["layers"][0]["arguments"]
    assert (arguments["filters"], arguments["multiplier"], arguments["padding"]) == (3, 1, "valid")
    assert arguments["bias_init"] == {"initializer": ["normal", initializers.normal().arguments]}


def test_a_later_change_of_default_does_not_alter_a_stored_model(tmp_path, monkeypatch):
    rv.save(rv.Sequential("batch 4", L.LayerNorm()), tmp_path / "file")
    monkeypatch.setitem(inspect.unwrap(L.LayerNorm.__init__).__kwdefaults__, "eps", 0.5)
    _parameters.cache_clear()
    try:
        assert (L.LayerNorm().eps, rv.load(tmp_path / "file").layer_norm_0.eps) == (0.5, 1e-5)
    finally:
        _parameters.cache_clear()


def test_a_custom_initializer_is_left_out_and_says_so_when_it_is_needed(tmp_path):
    model = rv.Sequential("batch 4", L.Dense(2, weight_init=nn.init.kaiming_normal_))
    loaded = reloaded(reloaded(model, tmp_path), tmp_path)
    assert_same(loaded.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="custom initializer"):
        rv.initialize(loaded)


def test_a_model_saved_under_one_default_dtype_loads_under_another(tmp_path):
    x = rv.Input("batch 4")
    rv.save(rv.Model(x, L.Dense(2)(x).to(torch.float64)), tmp_path / "file")
    data = vectors()
    torch.set_default_dtype(torch.float64)
    try:
        assert rv.load(tmp_path / "file")(data).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("again", [reloaded, lambda model, _: rv.optimize(model)])
def test_a_literal_dtype_stays_and_the_models_own_follows_it(again, tmp_path):
    x = rv.Input("batch 4")
    y = L.Dense(2)(x)
    model = again(rv.Model(x, [y.to(torch.float32), (y > 0).to(y.dtype)]), tmp_path).double()
    assert [y.dtype for y in model(vectors().double())] == [torch.float32, torch.float64]


@pytest.mark.parametrize("again", [reloaded, lambda model, _: rv.optimize(model)])
def test_layers_of_different_dtypes_come_back(again, tmp_path):
    ids, x = rv.Input("batch: int64"), rv.Input("batch 4")
    wide = L.Dense(4)(x.double()).float()
    model = rv.Model([ids, x], L.Dense(2)(wide + L.Embedding(3, 4)(ids)))
    inputs = torch.tensor([0, 2]), vectors(2)
    loaded = again(model, tmp_path)
    assert loaded.dense_0.weight.dtype == torch.float64
    assert_same(loaded(*inputs), model(*inputs))


def test_a_layer_assigned_by_hand_is_saved(tmp_path):
    model, x = nested().eval(), vectors()
    model.head = rv.build(L.Dense(5), "batch 6")
    assert_same(reloaded(model, tmp_path)(x), model(x))


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    model, x = cnn().eval(), images()
    loaded, path = reloaded(model, tmp_path), tmp_path / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(loaded(x), model(x))


def test_loading_on_meta_keeps_the_dtypes_and_constants(tmp_path):
    x = rv.Input("batch 4")
    model = rv.Model(x, L.Dense(4)(x) + torch.ones(4)).double()
    loaded = reloaded(model, tmp_path, device="meta")
    assert (loaded.dense_0.weight.is_meta, loaded.dense_0.weight.dtype) == (True, torch.float64)
    assert_same(rv.initialize(loaded).constant_0, model.constant_0)


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


@dataclasses.dataclass
class Options:
    power: int = 1


class Dense(rv.Layer):
    """The user's own, whose name is also one of Ranvier's."""

    def __init__(self, options, *inner, shift=0.5):
        super().__init__()
        self.options, self.shift = options, shift
        self.inner, self.linear = nn.ModuleList(inner), nn.Linear(4, 4)

    def declare(self, x):
        self.gain = rv.Weight(x.shape[-1:], "ones")

    def forward(self, x):
        return self.inner[0](self.linear(x * self.gain)) ** self.options.power + self.shift


def test_the_users_classes_come_from_the_caller(tmp_path):
    x, data = rv.Input("batch 4"), vectors()
    y = Dense(Options(2), L.Dense(3))(x)
    model = roughened(rv.Model(x, Pair(y, 2 * y)))
    state = torch.get_rng_state()
    loaded = reloaded(model, tmp_path, classes=[Dense, Options, Pair])
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(loaded(data).high, model(data).high)
    with pytest.raises(ValueError, match=r"pass it as rv.load\(path, classes=\[Dense\]\)"):
        rv.load(tmp_path / "model.safetensors", classes=[Options, Pair])


def changed(change):
    model = nested()
    change(model)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rv.Sequential("b 4", L.Lambda(torch.relu, name="f")), "f, Lambda.*holds code"),
        (lambda: rv.Sequential("b 4", type("Own", (nn.ReLU,), {})()), "wrap_0.module.*from_torch"),
        (lambda: rv.Sequential("b 4", L.Dense(2, activation=lambda x: x)), "dense_0.*<lambda>"),
        (lambda: rv.Sequential("b 4", F.operation()(lambda x: x)), "not among the functions"),
        (lambda: changed(lambda m: setattr(m.head, "forward", abs)), "given another forward"),
        (lambda: nested(device="meta"), "on the meta device"),
        (lambda: changed(lambda m: setattr(m.encoder.batch_norm_0, "eps", 1.0)), "eps was changed"),
        (lambda: changed(lambda m: setattr(m, "extra", L.Flatten())), "extra was added by hand"),
        (lambda: changed(lambda m: m.register_buffer("step", torch.ones(1))), "no place for step"),
        (
            lambda: changed(lambda m: setattr(m.head, "activation", abs)),
            "activation was changed",
        ),
        (
            lambda: changed(lambda m: nn.utils.parametrizations.weight_norm(m.head)),
            "cannot save",
        ),
    ],
)
def test_what_would_not_come_back_is_refused_before_writing(make, message, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises(ValueError, match=message):
        rv.save(make(), tmp_path / "file")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("first", "fix"),
    [("file", "the model comes first"), ({}, "the model itself"), (nn.ReLU(), "its state_dict")],
)
def test_save_says_what_to_do_with_what_is_not_a_model(first, fix):
    with pytest.raises(TypeError, match=fix):
        rv.save(first, "file")


def test_a_function_with_no_rule_of_its_own_comes_back(tmp_path):
    x, edges, data = rv.Input("batch 4"), torch.tensor([-1.0, 0, 1]), vectors()
    model = rv.Model(x, (torch.bucketize(x, edges), T.triplet_margin_loss(x, -x, 2 * x)))
    assert_same(reloaded(model, tmp_path)(data), model(data))
