"""Sizes that depend on values, against the same code on tensors."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L
from ranvier.shapes import Dim
from tests.models.common import reloaded


def symbols():
    return rv.Input("b t 4", name="x"), rv.Input("b t: bool", name="keep")


def data(kept, b=2, t=5):
    return torch.randn(b, t, 4), (torch.randperm(b * t) < kept).view(b, t)


def ids(x):
    return (x.flatten() * 2).long().abs()


def as_called_twice(model):
    x, keep = symbols()
    return rv.Model([x, keep], [model(x, keep), model(-x, ~keep)])


CALLS = [
    lambda x, keep: (x[keep], x[x > 0], x[:, keep[0]], x[keep, 1:], x[..., x[0, 0] > 0]),
    lambda x, keep: (keep.nonzero(), torch.where(keep), x[keep.nonzero(as_tuple=True)] + x[keep]),
    lambda x, keep: x.masked_select(keep[..., None]) + (2 * x).masked_select(keep[..., None]),
    lambda x, keep: x[x > 0] * (2 * x)[x > 0] + x.flatten()[(x > 0).view(-1)],
    lambda x, keep: x[keep, x[keep].argmax(-1)],
    lambda x, keep: torch.unique(ids(x), return_inverse=True, return_counts=True),
    lambda x, keep: (keep.unique_consecutive(return_inverse=True, dim=1), ids(x).bincount()),
    lambda x, keep: x.flatten().repeat_interleave(ids(x)) + ids(x).repeat_interleave(ids(x)),
    lambda x, keep: (x.sum() * x[keep].shape[0], torch.arange(x[keep].shape[0] + 1)),
    lambda x, keep: torch.cat([x[keep], x[~keep]]).reshape_as(x) / (1 + x[keep].shape[0]) ** 0.5,
    lambda x, keep: x[keep][x[keep][:, 0] > 0].flatten(),
    lambda x, keep: x[keep] @ x[~keep].T,
]


@pytest.mark.parametrize("call", CALLS)
def test_a_model_and_its_copies_compute_what_the_code_does_on_tensors(call, tmp_path):
    inputs = symbols()
    model = rv.Model(inputs, call(*inputs))
    twice = as_called_twice(model)
    alike = [pickle.loads(pickle.dumps(model)), reloaded(model, tmp_path), rv.optimize(model)]
    nested = [twice, reloaded(twice, tmp_path), rv.optimize(twice)]
    for x, keep in (data(3), data(0), data(1), data(10), data(4, 3, 2)):
        for each in (model, *alike):
            assert_close(each(x, keep), call(x, keep))
        for each in nested:
            assert_close(each(x, keep), [call(x, keep), call(-x, ~keep)])
    assert rv.summary(twice).error is None


def test_operators_with_no_shape_rule_take_such_a_size():
    def call(x, keep):
        return torch.zeros_like(x).masked_scatter(keep[..., None], x[keep].sort(0).values)

    model = rv.Model(inputs := symbols(), call(*inputs))
    for inputs in (data(3), data(0), data(1)):
        assert_close(model(*inputs), call(*inputs))


def selecting_model(**options):
    x, keep = symbols()
    y = L.Dense(6, name="first")(x[keep])
    y = L.Chain(L.LayerNorm(), L.Dropout(0.0), L.Dense(2), name="body")(y.relu())
    return rv.Model([x, keep], y * y.shape[0] + x[keep][:, :2], **options)


def by_hand(model, x, keep):
    return model.body(model.first(x[keep]).relu()) * keep.sum() + x[keep][:, :2]


@pytest.mark.parametrize("kept", [0, 1, 7])
def test_layers_compose_after_a_selection_and_can_be_rewritten(kept):
    model, (x, keep) = selecting_model(), data(kept)
    results = model(x.requires_grad_(), keep), by_hand(model, x, keep)
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sum(), [x, *model.parameters()]) for y in results))
    assert_close(rv.optimize(model)(x, keep), results[1])
    assert_close(rv.lora(model, rank=1)(x, keep), results[1])
    assert_close(rv.cut(model, after="first")(x, keep), model.first(x[keep]))


def test_models_of_one_architecture_have_the_same_names_and_class():
    first, second = selecting_model(), selecting_model()
    assert type(first) is type(second)
    assert str(rv.summary(first)) == str(rv.summary(second))
    rows = {row.name: row for row in rv.summary(first).rows}
    assert (str(rows["first"].outputs[0].shape), str(rows["first"].multiply_adds)) == (
        "(n, 6)",
        "24*n",
    )
    assert "(n, 6)" in repr(rv.diagram(first))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, keep: x[keep] + x[~keep],
        lambda x, keep: x[keep] + x.flatten(0, 1),
        lambda x, keep: x[x > 0] + x[x > 1],
        lambda x, keep: x[torch.rand_like(x) > 0.5] + x[torch.rand_like(x) > 0.5],
    ],
)
def test_other_selections_do_not_agree(call):
    with pytest.raises(rv.ShapeError, match=r"comes from getitem at[\s\S]*depends on values"):
        call(*symbols())


def test_a_nested_model_counts_the_mask_that_it_is_given():
    model, (x, keep) = selecting_model(), symbols()
    outer = rv.Model([x, keep], model(x, keep) + model(-x, keep) + x[keep][:, 2:])
    with pytest.raises(rv.ShapeError, match="depends on values"):
        model(x, keep) + model(x, ~keep)
    x, keep = data(3)
    assert_close(outer(x, keep), model(x, keep) + model(-x, keep) + x[keep][:, 2:])


def pairs(y):
    rv.assert_divisible(y, 2, dim=0)
    return y


@pytest.mark.parametrize(
    ("call", "good", "bad", "says"),
    [
        (lambda y, x: y[:3], 3, 2, "so n is 2, but getitem at .* needs n to be at least 3"),
        (lambda y, x: y.reshape(x.shape[0], 4), 2, 3, "b is 2 and n is 3, but reshape at"),
        (lambda y, x: pairs(y), 4, 1, "assert_divisible at .* needs n to be a multiple of 2"),
        (lambda y, x: L.Conv(1, 3)(y.T[None]), 3, 0, r"conv_0, Conv\(1, 3\) at"),
        (lambda y, x: rv.Sequential("2*k 4", L.Dense(1))(y), 0, 5, "n to be a multiple of 2"),
    ],
)
def test_a_requirement_is_checked_once_the_size_is_known(call, good, bad, says, tmp_path):
    x, keep = symbols()
    model = rv.Model([x, keep], call(x[keep], x))
    for each in (model, reloaded(model, tmp_path), rv.optimize(model), copy.deepcopy(model)):
        each(*data(good))
        with pytest.raises(rv.ShapeError, match=rf"gave shape \({bad}, 4\)") as raised:
            each(*data(bad))
        assert each is not model or raised.match(says)


def test_a_sequential_model_checks_at_every_call():
    model = rv.Sequential("b", L.Chain(torch.relu, lambda x: x[x > 0]), lambda y: y[:2], L.Chain())
    for _ in range(2):
        assert model(torch.tensor([1.0, -1, 2, 3])).tolist() == [1, 2]
        with pytest.raises(rv.ShapeError, match="n is 1"):
            model(torch.tensor([1.0, -1, -2, -3]))


class Positive(nn.Module):
    def forward(self, x):
        return x[x[:, 0] > 0]


class InPlace(rv.Layer):
    def __init__(self):
        super().__init__()
        self.select, self.dense = L.Lambda(Positive().forward), L.Dense(4)

    def forward(self, x):
        y = x.clone()
        y[y < -1] = 0
        return torch.cat([self.dense(self.select(y)), self.dense(y[y[:, 1] > 0])])


SELECTING_LAYERS = [
    pytest.param(lambda: L.Wrap(Positive()), marks=pytest.mark.interop),
    lambda: L.Lambda(lambda x: torch.cat([x[x[:, 0] > 0], x[x[:, 1] > 0], x[:1]])),
    lambda: L.Wrap(Positive(), output_shape=lambda x: (Dim.named("kept"), 4)),
    lambda: L.Wrap(Positive(), output_shape=lambda x: (2 * Dim.named("k") + 1, 4)),
    pytest.param(InPlace, marks=pytest.mark.interop),
]


@pytest.mark.parametrize("make", SELECTING_LAYERS)
def test_each_call_of_a_layer_that_selects_has_its_own_size(make):
    layer, x = make(), rv.Input("b 4")
    first, second = layer(x), layer(-x)
    model = rv.Model(x, [L.Dense(2)(first), second * first.shape[0], second * second.shape[0]])
    for x in (torch.randn(7, 4), torch.ones(1, 4)):
        first, second = layer(x), layer(-x)
        expected = [model.dense_0(first), second * len(first), second * len(second)]
        assert_close(model(x), expected)
        assert_close(rv.optimize(model)(x), expected)
    assert rv.summary(model).error is None


def test_a_declared_name_agrees_with_its_namesakes_if_the_data_does():
    nodes, graphs = rv.Input("n 4"), rv.Input("graphs 4")
    pool = L.Wrap(Positive(), output_shape=lambda x: (Dim.named("graphs"), 4))
    model = rv.Model([nodes, graphs], pool(nodes) + pool(2 * nodes) + graphs)
    assert model(torch.ones(2, 4), torch.ones(2, 4)).tolist() == [[4] * 4] * 2
    with pytest.raises(rv.ShapeError, match="graphs is 2 and graphs_1 is 1"):
        model(torch.ones(1, 4), torch.ones(2, 4))


def test_a_shape_that_assumed_too_much_inside_a_layer_is_not_passed_on():
    model = rv.Sequential("b", L.Lambda(lambda x: x[x > 0][:2]))
    assert model(torch.ones(3)).shape == (2,)
    with pytest.raises(rv.ShapeError, match=r"composed to give \(2,\)[\s\S]*n to be at least 2"):
        model(torch.ones(1))


def test_a_mask_that_a_layer_changes_between_two_selections_is_noticed():
    x, keep = symbols()
    first = x[keep]
    cleared = L.Lambda(lambda keep: keep.zero_(), output_shape=lambda keep: keep.shape)(keep)
    model = rv.Model([x, keep], [first, cleared, x[keep]])
    with pytest.raises(rv.ShapeError, match=r"gave shape \(0, 4\), but .* n is 3"):
        model(*data(3))


def test_a_size_is_read_from_a_selection_that_the_models_inputs_allow():
    (x, keep), labels = symbols(), rv.Input("b t: int64")
    count = labels[keep].shape[0]
    x[keep]
    assert rv.Model([x, keep], torch.ones((count,)))(*data(3)).shape == (3,)
    with pytest.raises(ValueError, match="not connected to the model's inputs"):
        rv.Model(x, x * count)


def test_a_constant_mask_gives_a_fixed_size(tmp_path):
    x, columns = rv.Input("b 4"), torch.tensor([True, False, True, True])
    y = L.Dense(2)(x[:, columns])
    model = reloaded(rv.Model(x, y[y > 0]), tmp_path)
    assert model.dense_0.weight.shape == (2, 3)
    assert rv.summary(model).error is None


def test_nothing_keeps_a_model_alive():
    x, keep = symbols()
    dense = L.Dense(4)
    rv.Model([x, keep], dense(x)[keep].reshape(-1, 8))
    alive = weakref.ref(dense)
    del x, keep, dense
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("fullgraph", [True, pytest.param(False, marks=pytest.mark.interop)])
def test_it_compiles_with_its_requirements(fullgraph):
    torch.compiler.reset()
    inner, (x, keep) = selecting_model(), symbols()
    kept = L.Wrap(Positive(), output_shape=lambda x: (Dim.named("kept"), 2))(inner(x, keep))
    model = rv.Model([x, keep], [kept / (1 + kept.shape[0]) ** 0.5, x[~keep][:2]])
    compiled = torch.compile(model, fullgraph=fullgraph, backend="eager")
    for inputs in (data(3), data(0), data(1)):
        assert_close(compiled(*inputs), model(*inputs))
    with pytest.raises(RuntimeError if fullgraph else rv.ShapeError):
        compiled(*data(9))


@pytest.mark.interop
def test_it_exports():
    model = selecting_model()
    exported = torch.export.export(model, data(3)).module()
    for inputs in (data(0), data(1), data(8)):
        assert_close(exported(*inputs), model(*inputs))
