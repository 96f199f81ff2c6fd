"""A model accepts and refuses the same inputs on its fast path as it does under a hook."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L


def outcome(model, x):
    torch.manual_seed(0)
    try:
        return model(x)
    except rv.ShapeError as error:
        return error.who, error.fact


def assert_same_outcome(model, x):
    twin = copy.deepcopy(model)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        plain = outcome(twin, x)
    fast = outcome(model, x)
    assert fast == plain if isinstance(plain, tuple) else torch.allclose(fast, plain, atol=1e-5)
    return plain


class Liar(rv.Layer):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def output_shape(self, x):
        return x.shape

    def forward(self, x):
        return self.change(x)


LAYERS = [
    lambda: L.Dense(4, activation="relu"),
    lambda: L.Dense(4, activation="softmax"),
    lambda: L.Conv(4, 3, padding=1),
    lambda: L.Chain(L.Conv(4, 1, activation="relu"), L.MaxPool(2)),
    lambda: L.Chain(L.Conv(4, 1), L.BatchNorm()),
    lambda: L.Chain(L.Conv(4, 1), L.BatchNorm(), L.Activation("relu"), L.MaxPool(2)),
    lambda: L.ConvTranspose(4, 2),
    lambda: L.BatchNorm(),
    lambda: L.BatchNorm().eval(),
    lambda: L.LayerNorm(),
    lambda: L.RMSNorm(),
    lambda: L.Activation("relu"),
    lambda: L.Dropout(0.5),
    lambda: L.Residual(L.Conv(4, 1)),
    lambda: L.FeedForward(8),
]
CHANGES = [
    lambda x: x[0],
    lambda x: x[:, :1],
    lambda x: x[..., :1],
    lambda x: x[..., :0],
    lambda x: x[:1, :, :1, :1],
    lambda x: x[None],
    lambda x: x.long(),
]


@pytest.mark.parametrize("change", range(len(CHANGES)))
@pytest.mark.parametrize("layer", range(len(LAYERS)))
def test_a_layer_checks_an_input_that_composing_did_not_foresee(layer, change):
    model = rv.Sequential("b 4 4 4", Liar(CHANGES[change]), LAYERS[layer]())
    x = torch.randn(4, 4, 4, 4)
    if change == 3:  # NaN, from statistics of nothing, equals nothing
        model.eval()
    assert_same_outcome(model, x)


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "update", rv.build(L.Dense(1), "b 4")),
        lambda block: block.add_module("update", nn.Linear(4, 1)),
        lambda block: setattr(block.update, "activation", lambda x: x[:, :1]),
        lambda block: setattr(block.update, "bias", nn.Parameter(torch.ones(1))),
        lambda block: setattr(block.update.weight, "data", torch.ones(4)),
    ],
)
def test_a_change_after_the_first_call_is_checked(change):
    model = rv.Sequential("b 4", L.Residual(L.Dense(4, name="update"), name="block"))
    model(x := torch.randn(4, 4))
    change(model.block)
    assert isinstance(assert_same_outcome(model, x), tuple)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.conv, "stride", 2),
        lambda model: setattr(model.conv, "activation", lambda y: y.view(-1).neg().view(y.shape)),
        lambda model: setattr(model.conv, "bias", None),
        lambda model: setattr(model.norm, "eps", 1.0),
        lambda model: model.norm.eval(),
        lambda model: model.eval(),
        lambda model: setattr(model.drop, "rate", 0.9),
        lambda model: setattr(model.pool, "dilation", 2),
    ],
)
def test_an_option_assigned_after_the_first_call_takes_effect(change):
    conv = L.Conv(4, 3, activation="relu", bias_init="ones", name="conv")
    rest = L.MaxPool(2, name="pool"), L.BatchNorm(name="norm"), L.Dropout(0.5, name="drop")
    model, x = rv.Sequential("b 3 h w", conv, *rest), torch.randn(2, 3, 12, 12)
    before = outcome(model, x)
    change(model)
    after = assert_same_outcome(model, x)
    assert before.shape != after.shape or not torch.allclose(before, after)


def test_a_check_in_a_branch_that_composing_never_ran_still_runs():
    class Branching(rv.Layer):
        def forward(self, x):
            return F.residual(x, x if self.training else x[:, :1])

    model = rv.Sequential("b 3", Branching()).eval()
    with pytest.raises(rv.ShapeError, match="must have one shape"):
        model(torch.ones(2, 3))


def test_weights_that_went_to_the_meta_device_are_refused():
    model = rv.Sequential("b 4", L.Dense(4), L.Dense(4, name="head"))
    model(torch.ones(1, 4))
    model.head.to("meta")
    with pytest.raises(RuntimeError, match="has no weights"):
        model(torch.ones(1, 4))


def test_other_weights_can_be_passed_in():
    model, x = rv.Sequential("b 4", L.Dense(2, name="head")), torch.randn(3, 4)
    model(x)
    weights = {"head.weight": torch.ones(2, 4), "head.bias": torch.ones(2)}
    assert_close(torch.func.functional_call(model, weights, x), x.sum(1, True).expand(3, 2) + 1)


def test_a_chain_that_has_run_before_still_has_its_entry_and_its_hooks():
    model, x, seen = rv.Sequential("b 4", L.Dense(2, activation="relu")), torch.ones(3, 4), []
    assert_close(model(x), model(x))
    with pytest.raises(rv.ShapeError, match="input"):
        model(x[None])
    with model.register_forward_hook(lambda *_: seen.append(True)):
        model(x)
    assert seen
    with pytest.raises(rv.ShapeError, match="float64"):
        model.double()(x)


def doubling(kind):
    forward = kind.forward
    return lambda self, *args: 2 * forward(self, *args)


def with_every_kind_of_step():
    inner = rv.Sequential("b 4", L.Dense(4), name="inner", seed=1)
    chain, block = L.Chain(L.Dense(4), name="chain"), L.Residual(L.Dense(4), name="block")
    return rv.Sequential("b 4", inner, chain, block, L.Dropout(0.0, name="drop"), seed=0)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("path", ["", "inner", "chain", "block", "drop"])
def test_a_class_assigned_to_a_module_is_what_runs(path, has_run):
    model, x = with_every_kind_of_step(), torch.randn(3, 4)
    before = (model if has_run else with_every_kind_of_step())(x)
    module = model.get_submodule(path)
    module.__class__ = type("Doubling", (type(module),), {"forward": doubling(type(module))})
    for _ in range(2):
        assert_close(model(x), 2 * before)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("kind", [L.Chain, L.Residual, L.Dropout])
def test_a_forward_patched_on_a_built_in_class_is_what_runs(kind, has_run, monkeypatch):
    model, x = with_every_kind_of_step(), torch.randn(3, 4)
    before = (model if has_run else with_every_kind_of_step())(x)
    monkeypatch.setattr(kind, "forward", doubling(kind))
    assert_close(model(x), 2 * before)


def test_running_statistics_can_be_dropped_after_the_first_call():
    model, x = rv.Sequential("b 4", L.BatchNorm(name="norm")), torch.randn(8, 4)
    model(x)
    model.norm.running_mean = model.norm.running_var = None
    assert_close(model(x), nn.functional.batch_norm(x, None, None, training=True))


@pytest.mark.parametrize(
    "before",
    [
        lambda: [L.Conv(4, 1, activation="relu")],
        lambda: [L.Conv(4, 1), L.Activation("relu")],
        lambda: [L.Conv(4, 1), L.BatchNorm(), L.Activation("relu")],
    ],
)
def test_a_max_pool_that_runs_early_is_still_cited_for_its_own_error(before, own_batch_norm):
    layers = Liar(lambda x: x[..., :1]), *before(), L.MaxPool(2, name="pool")
    with pytest.raises(rv.ShapeError) as caught:
        rv.Sequential("b 4 4 4", *layers)(torch.randn(4, 4, 4, 4))
    assert [note.split(",")[0] for note in caught.value.__notes__] == ["in pool"]
