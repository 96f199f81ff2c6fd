import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L


def test_a_chain_takes_the_checkpoint_of_the_same_sequential():
    theirs = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    ours = rv.build(L.Chain(L.Dense(3), torch.tanh, L.Dense(2)), "batch 4")
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 4)
    assert_close(ours(x), theirs(x))


def test_a_layer_that_comes_twice_in_a_chain_is_held_once():
    dense, x = L.Dense(4, bias=False, name="step"), torch.randn(2, 4)
    chain = rv.build(L.Chain(dense, dense), x)
    assert list(chain.state_dict()) == ["step.weight"]
    assert_close(chain(x), x @ dense.weight.T @ dense.weight.T)


def test_the_first_layer_gets_the_other_arguments():
    x, gate = torch.randn(2, 4), torch.rand(2, 4)
    assert_close(L.Residual(lambda x, *, gate: x * gate, torch.neg)(x, gate=gate), x - x * gate)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: L.Chain([L.Dense(2)]), TypeError, r"unpack it with \*"),
        (lambda: L.Parallel(L.Flatten), TypeError, "construct one"),
        (lambda: L.Chain(L.Flatten(name="a"), L.Flatten(name="a")), ValueError, "named 'a'"),
        (lambda: L.Residual(L.Flatten(name="shortcut")), ValueError, "named 'shortcut'"),
        (lambda: L.Lambda(nn.ReLU()), TypeError, "see L.Wrap"),
        (lambda: L.Residual(L.Dense(1))(rv.Input("b 4")), rv.ShapeError, "shortcut=L.Dense"),
        (lambda: L.Add()(rv.Input("b 4")), rv.ShapeError, "pass them together"),
        (lambda: L.Chain()(torch.ones(4), mask=None), TypeError, "mask"),
    ],
)
def test_a_mistake_gets_its_fix(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_a_function_cannot_hide_weights_from_the_model():
    x, dense = rv.Input("b 4"), L.Dense(4)
    with pytest.raises(ValueError, match="Dense"):
        L.Lambda(lambda x: dense(x))(x)
    with pytest.raises(ValueError, match="Dense"):
        F.cond(x.sum() > 0, L.Dense(4), torch.neg, x)


@pytest.mark.parametrize(
    ("layer", "layout"),
    [
        (L.Residual(L.Chain(L.Conv(4, 1), L.BatchNorm()), L.DropPath(0.1)), "channels_last"),
        (L.Residual(L.BatchNorm(), shortcut=L.Conv(4, 1), activation="relu"), "channels_last"),
        (L.Parallel(L.MaxPool(2), L.Chain()), "any"),
        (L.Chain(L.Conv(4, 1), torch.neg), "contiguous"),
        (L.Residual(L.Conv(4, 1), activation=torch.neg), "contiguous"),
    ],
)
def test_the_layout_is_the_one_that_suits_every_child(layer, layout):
    assert layer.memory_layout() == layout


@pytest.mark.parametrize(
    "holding",
    [
        L.Lambda,
        L.Activation,
        lambda f: L.Chain(L.Conv(4, 1), f),
        lambda f: L.Parallel(L.Conv(4, 1), f),
        lambda f: L.Residual(L.Conv(4, 1), shortcut=f),
        lambda f: L.SeparableConv(4, 1, activation=f),
        lambda f: lambda x: L.Cond(f, f)(x.sum() > 0, x),
    ],
)
def test_a_users_function_gets_a_contiguous_tensor(holding):
    seen = []

    def function(x):
        if isinstance(x, torch.Tensor):
            seen.append(x.is_contiguous())
        return x

    rv.Sequential("b 3 5 5", L.Conv(4, 1), holding(function))(torch.randn(2, 3, 5, 5))
    assert seen == [True]


def test_a_model_follows_hooks_and_replacements_inside_a_chain():
    chain = L.Chain(
        L.Parallel(L.Conv(2, 1), L.Conv(2, 1)), L.Add(), L.Activation("relu", name="last")
    )
    model, x, seen = rv.Sequential("b 3 h w", chain), torch.randn(2, 3, 4, 4), []
    total = chain[0][0](x) + chain[0][1](x)
    assert_close(model(x), total.relu())
    chain.last = L.Activation("tanh")
    assert_close(model(x), total.tanh())
    chain[1].register_forward_hook(lambda _, __, y: seen.append(y.is_contiguous()))
    model(x)
    assert seen == [True]


def branching(if_true, if_false):
    flag, x = rv.Input(": bool"), rv.Input("b 4")
    return rv.Model([flag, x], L.Cond(if_true, if_false, name="choice")(flag, x))


@pytest.mark.parametrize("flag", [True, False])
def test_cond_runs_only_the_chosen_branch(flag):
    norms = L.BatchNorm(), L.BatchNorm()
    branching(*norms)(torch.tensor(flag), torch.randn(3, 4)).sum().backward()
    assert [norm.num_batches_tracked.item() for norm in norms] == [flag, not flag]
    assert [norm.weight.grad is not None for norm in norms] == [flag, not flag]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (L.Dense(3), r"one shape, got \(b, 4\) and \(b, 3\)"),
        (lambda x: x.long(), "float32 and int64"),
        (lambda x: (x, x), "different containers"),
    ],
)
def test_cond_checks_that_its_branches_agree(other, message):
    with pytest.raises(rv.ShapeError, match=f"choice.*{message}"):
        branching(L.Dense(4), other)


def test_cond_compiles_once_for_both_branches_and_trains():
    model = branching(L.Dense(4, activation="tanh"), L.Chain())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x = torch.randn(3, 4, requires_grad=True)
    compiled(torch.tensor(True), x)
    with torch.compiler.set_stance("fail_on_recompile"):
        for flag in map(torch.tensor, [True, False]):
            results = [
                (y, *torch.autograd.grad(y.sum(), [x, *model.parameters()], materialize_grads=True))
                for y in (compiled(flag, x), model(flag, x))
            ]
            assert_close(*results)


def test_an_optional_input_takes_its_default():
    x, shift = rv.Input("b 4"), rv.Input("b 4", name="shift", default=2.0)
    model, ones = rv.Model([x, shift], L.Add()([x, shift])), torch.ones(3, 4)
    assert_close((model(ones), model(ones, shift=ones)), (3 * ones, 2 * ones))


def language_model(**options):
    table = L.Embedding(5, 4, name="table")
    return rv.Sequential("b t: int64", table, L.TiedHead(table, name="head"), **options)


@pytest.mark.parametrize(
    "make",
    [
        lambda: language_model(seed=0),
        lambda: rv.initialize(language_model(device="meta"), seed=0),
        lambda: copy.deepcopy(language_model(seed=0)).double().float(),
    ],
    ids=["new", "meta", "copied"],
)
def test_a_tied_head_shares_the_table_and_leaves_its_values_alone(make):
    model = make()
    assert model.head.weight is model.table.weight
    assert list(model.state_dict()) == ["table.weight", "head.weight"]
    untied = rv.Sequential("b t: int64", L.Embedding(5, 4, name="table"), seed=0)
    assert_close(model.table.weight, untied.table.weight)


def test_a_table_that_its_head_built_is_not_drawn_again():
    table = L.Embedding(5, 4)
    before = rv.build(L.TiedHead(table), "b 4").weight.detach().clone()
    assert_close(rv.Sequential("b: int64", table)(torch.arange(5)), before)
