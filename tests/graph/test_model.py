import copy
import gc
import pickle
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L


def classifier(**options):
    image = rv.Input("batch 1 28 28", name="image")
    return rv.Sequential(image, L.Conv(2, 3), L.Flatten(), L.Dense(10, name="head"), **options)


def test_a_model_is_an_ordinary_module():
    model = classifier()
    assert isinstance(model, nn.Module)
    assert list(model.state_dict()) == ["conv_0.weight", "conv_0.bias", "head.weight", "head.bias"]
    assert model.get_submodule("head").weight.shape == (10, 2 * 26 * 26)
    assert "(head): Dense(10)" in repr(model)


@pytest.mark.parametrize(
    ("x", "says"),
    [
        (
            torch.ones(2, 1, 32, 32),
            r"input image .* axis 2 is 32, not 28[\s\S]*resize axis 2 to 28",
        ),
        (torch.ones(2, 28, 28, 1), r"input image .* axis 1 [\s\S]*permute\(0, 3, 1, 2\)"),
        (torch.ones(2, 1, 28, 28).double(), r"input image has dtype float64[\s\S]*torch.float32"),
        (torch.ones(2, 1, 28, 28).byte(), r"input image has dtype uint8"),
        (torch.ones(1, 28, 28), r"input image .* rank is 3[\s\S]*unsqueeze"),
    ],
)
def test_a_bad_input_is_refused_at_the_entry_with_the_fix(x, says):
    model = classifier()
    model(torch.ones(2, 1, 28, 28))
    model.conv_0.register_forward_pre_hook(lambda *_: pytest.fail("a layer ran"))
    with pytest.raises(rv.ShapeError, match=says):
        model(x)


def test_a_floating_input_follows_the_model_and_autocast():
    model, x = classifier(), torch.ones(2, 1, 28, 28)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x.bfloat16()).dtype == model(x).dtype == torch.bfloat16
    with pytest.raises(rv.ShapeError, match="bfloat16"):
        model(x.bfloat16())
    assert model.double()(x.double()).dtype == torch.float64
    with pytest.raises(rv.ShapeError, match="expected float64"):
        model(x)
    assert classifier(dtype=torch.float64)(x.double()).dtype == torch.float64


def test_weights_take_the_dtype_of_an_explicit_input():
    model = rv.Sequential("b 3: float64", L.Dense(2))
    assert model(torch.ones(1, 3).double()).dtype == torch.float64
    assert model.float()(torch.ones(1, 3)).dtype == torch.float32


def test_several_inputs_go_by_position_or_name_and_share_their_axes():
    a, b = rv.Input("n 2", name="a"), rv.Input("n 2", name="b")
    model, one = rv.Model([a, b], a - b), torch.ones(3, 2)
    assert model(3 * one, one).eq(2).all()
    assert model(b=one, a=3 * one).eq(2).all()
    assert model(3 * one, b=one).eq(2).all()
    with pytest.raises(rv.ShapeError, match=r"input b .* axis 0 is 1, but n is 3 in input a"):
        model(one, one[:1])


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda m, x: m(x), "input mask is missing"),
        (lambda m, x: m(x, x, x), "was given 3"),
        (lambda m, x: m(x, msk=x), "did you mean 'mask'"),
        (lambda m, x: m(x, x, mask=x), "given twice"),
        (lambda m, x: m([x, x]), r"unpack the inputs with \*"),
        (lambda m, x: m(np.ones(2), x), "not ndarray; convert it"),
    ],
)
def test_a_bad_call_is_a_type_error(call, says):
    x, mask = rv.Input("n", name="x"), rv.Input("n", name="mask")
    with pytest.raises(TypeError, match=says):
        call(rv.Model([x, mask], x * mask), torch.ones(2))


def test_inputs_and_outputs_nest():
    Pair = namedtuple("Pair", "left right")
    x, pair = rv.Input("n"), Pair(rv.Input("n"), rv.Input("n"))
    model = rv.Model({"x": x, "pair": pair}, {"sum": x + pair.left, "rest": Pair(pair.right, None)})
    one = torch.ones(1)
    expected = {"sum": 3 * one, "rest": Pair(3 * one, None)}
    assert model({"pair": Pair(2 * one, 3 * one), "x": one}) == expected
    assert model(x=one, pair=(2 * one, 3 * one)) == expected
    with pytest.raises(rv.ShapeError, match=r"input .*pair.*right"):
        model(x=one, pair=(one, torch.ones(2)))


def test_an_input_may_be_a_formula_and_have_a_default():
    x = rv.Input("b seq")
    past = rv.Input("b past", name="past", default=0)
    mask = rv.Input("b past+seq", name="mask", default=1)
    shift = rv.Input("b 1", name="shift", default=torch.tensor([10.0]))
    model = rv.Model([x, past, mask, shift], torch.cat([past, x], 1) * mask + shift)
    one = torch.ones(1, 2)
    assert model(one).tolist() == [[11, 11]]
    assert model(one, 2 * one, None, one[:, :1]).tolist() == [[3, 3, 2, 2]]
    assert model(one, mask=torch.tensor([[1.0, 0]])).tolist() == [[11, 10]]
    with pytest.raises(rv.ShapeError, match=r"past\+seq is 2 \(past is 0"):
        model(one, mask=torch.ones(1, 3))
    with pytest.raises(rv.ShapeError, match=r"past\+seq is 4"):
        model(one, one, one)


def skip_connection(x):
    return x + L.MaxPool(2)(L.MaxPool(2)(x)).repeat_interleave(4, dim=2)


def test_a_broken_requirement_names_the_axis_the_line_and_sizes_that_work():
    x = rv.Input("b 1 t", name="signal")
    model = rv.Model(x, skip_connection(x))
    assert model(torch.ones(1, 1, 8)).shape == (1, 1, 8)
    line = skip_connection.__code__.co_firstlineno + 1
    says = rf"signal .* t is 10 \(axis 2\), but add at test_model.py:{line} [\s\S]* 8 and 12"
    with pytest.raises(rv.ShapeError, match=says):
        model(torch.ones(1, 1, 10))
    with pytest.raises(rv.ShapeError, match=r"max_pool_0, MaxPool\(2\) [\s\S]* for t is 4"):
        model(torch.ones(1, 1, 1))


def test_an_assertion_on_a_symbol_becomes_a_requirement():
    x = rv.Input("b t")
    rv.assert_divisible(x, 8, dim=1)
    with pytest.raises(rv.ShapeError, match=r"assert_divisible at test_model.py[\s\S]*8 and 16"):
        rv.Model(x, -x)(torch.ones(1, 9))
    with pytest.raises(TypeError, match="Pass it the symbol"):
        rv.assert_divisible(x.shape[1], 8)


def test_a_nested_model_binds_its_names_anew_and_passes_on_its_requirements():
    x = rv.Input("b 1 t")
    inner = rv.Model(x, L.Conv(2, 1)(skip_connection(x)), name="inner")
    a, b = rv.Input("n 1 8"), rv.Input("t 1 2*s")
    outputs = inner(a), inner(b)
    assert [str(y.shape) for y in outputs] == ["(n, 2, 8)", "(t, 2, 2*s)"]
    outer = rv.Model([a, b], outputs)
    data = torch.randn(3, 1, 8), torch.randn(2, 1, 4)
    torch.testing.assert_close(outer(*data), tuple(map(inner, data)))
    assert list(outer.state_dict()) == ["inner.conv_0.weight", "inner.conv_0.bias"]
    with pytest.raises(rv.ShapeError, match=r"s is 3 .* add at .* in inner[\s\S]* 2 and 4"):
        outer(data[0], torch.ones(2, 1, 6))
    with pytest.raises(rv.ShapeError, match=r"inner.* t is 6"):
        inner(rv.Input("n 1 6"))


def test_a_layer_used_twice_shares_its_weights():
    dense = L.Dense(3, bias=False)
    model, x = rv.Sequential("b 3", dense, dense), torch.randn(2, 3)
    assert len(list(model.parameters())) == 1
    torch.testing.assert_close(model(x), x @ dense.weight.T @ dense.weight.T)
    with pytest.raises(rv.ShapeError, match="expected 3 features"):
        dense(rv.Input("b 4"))


def test_default_names_count_per_model_and_avoid_given_ones():
    layers = L.Dense(2), L.BatchNorm(), L.Dense(2, name="dense_0"), nn.ReLU()
    names = [name for name, _ in rv.Sequential("b 2", *layers).named_children()]
    assert names == ["dense_1", "batch_norm_0", "dense_0", "wrap_0"]


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda x: rv.Sequential(x, L.Dense(2, name="a"), L.Dense(2, name="a")), "named 'a', made"),
        (lambda x: L.Dense(2, name="a.b"), "no dot"),
        (lambda x: rv.Sequential(x, L.Dense(2, name="forward")), "reserved"),
        (lambda x: rv.Sequential(x, L.Dense(2, name="training")), "reserved"),
        (lambda x: rv.Model(x, x + rv.Input("b 2", name="y")), "not connected .* input y made at"),
        (lambda x: rv.Model(x, torch.ones(2)), "not connected"),
        (lambda x: rv.Model(x, L.Dense(2)), "call the layer on a symbol"),
        (lambda x: rv.Model(-x, x), "made by rv.Input"),
        (lambda x: rv.Model([x, x], x), "listed twice"),
        (lambda x: rv.Model(x, x.repeat(rv.Input("n").shape[0], 1)), "n, which no input"),
        (lambda x: rv.Sequential("b h//2", L.Flatten()), "does not determine h"),
        (lambda x: rv.Sequential(L.Dense(2)), "shape first"),
        (lambda x: rv.Sequential(x, [L.Dense(2)]), r"unpack it with \*"),
        (lambda x: rv.Sequential(x, L.Flatten), "construct one"),
        (lambda x: rv.Sequential("b d", L.Dense(2)), "d has no fixed size"),
        (lambda x: rv.Input("b ..."), "fixed rank"),
        (lambda x: rv.Input("b: int64", torch.float32), "pattern says int64"),
        (lambda x: rv.Input("b 2", default=torch.ones(3)), "cannot combine"),
    ],
)
def test_a_badly_made_model_is_refused(make, says):
    with pytest.raises((TypeError, ValueError), match=says):
        make(rv.Input("b 2"))


def test_a_chain_of_5000_layers_composes_runs_and_copies():
    model = rv.Sequential("b 2", *(L.Activation("relu") for _ in range(5000)))
    assert copy.deepcopy(model)(torch.ones(1, 2)).tolist() == [[1, 1]]
    assert len(pickle.loads(pickle.dumps(model))._modules) == 5000


def test_a_model_of_operations_pickles():
    x = rv.Input("b 4")
    y = torch.nn.functional.max_pool1d(
        torch.cat([x, torch.ones(4) ** x], 1)[:, None, : x.shape[1]], 2
    )
    model, data = rv.Model(x, y.max(-1)), torch.randn(2, 4)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(data), model(data))


def test_each_intermediate_is_released_after_its_last_use():
    alive, seen = [], []

    class Probe(nn.Module):
        def forward(self, x):
            seen.append(sum(ref() is not None for ref in alive))
            y = x + 1
            alive.append(weakref.ref(y))
            return y

    probes = [L.Wrap(Probe(), output_shape=lambda x: x.shape) for _ in range(4)]
    rv.Sequential("b", *probes)(torch.ones(2))
    assert seen == [0, 1, 1, 1]


def test_a_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        model = copy.deepcopy(classifier())
        model(torch.ones(1, 1, 28, 28))
        reference = weakref.ref(model.head.weight)
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_an_error_while_running_says_which_layer_and_line():
    model = rv.Sequential("b: int64", L.Embedding(5, 2, name="words"))
    with pytest.raises(IndexError, match=r"to 7, .* allows 0 to 4\nin words, .* test_model.py"):
        model(torch.tensor([7]))


def test_models_of_one_architecture_make_an_ensemble():
    models, x = [rv.Sequential("b 3", L.Dense(2)) for _ in range(3)], torch.randn(4, 3)
    state = torch.func.stack_module_state(models)
    outputs = torch.vmap(lambda state: torch.func.functional_call(models[0], state, x))(state)
    torch.testing.assert_close(outputs, torch.stack([model(x) for model in models]))


def test_a_subclass_keeps_its_own_forward_when_nested():
    class Negated(rv.Model):
        def forward(self, x):
            return -super().forward(x)

    x = rv.Input("b")
    assert rv.Sequential("n", Negated(x, x + 1))(torch.ones(1)) == -2


def test_an_assigned_layer_is_built_and_gives_the_new_shapes():
    model = classifier()
    model.head = L.Dense(7)
    with pytest.raises(RuntimeError, match="rv.build"):
        model(torch.ones(1, 1, 28, 28))
    rv.build(model, "b 1 28 28")
    assert rv.Sequential("b 1 28 28", model, L.Dense(2)).dense_0.weight.shape == (2, 7)


def test_the_models_dtype_is_not_that_of_a_norm_or_of_a_layer_after_a_cast():
    mixed = rv.Sequential("b 4", L.LayerNorm(), L.Dense(2)).bfloat16()
    mixed.layer_norm_0.float()
    assert mixed(torch.ones(1, 4).bfloat16()).dtype == torch.bfloat16
    cast = rv.Sequential("b 4", L.Dense(4), lambda x: x.double(), L.Dense(2))
    assert cast(torch.ones(1, 4)).dtype == torch.float64
    assert rv.Sequential("b 4", lambda x: x.double(), L.Dense(2))(torch.ones(1, 4)).shape == (1, 2)


def test_nothing_is_required_of_an_input_that_is_left_as_none():
    x, extra = rv.Input("b 4"), rv.Input("b s 4", default=None)
    model = rv.Model([x, extra], L.Lambda(lambda x, e: x if e is None else x + e[:, 0])(x, extra))
    assert model(torch.ones(1, 4)).sum() == 4
    with pytest.raises(rv.ShapeError, match="s is 0"):
        model(torch.ones(1, 4), torch.ones(1, 0, 4))


def test_a_model_with_dict_inputs_exports_by_keyword():
    inputs = {"a": rv.Input("n 2"), "b": rv.Input("n 2")}
    model = rv.Model(inputs, inputs["a"] - inputs["b"])
    given = {key: torch.ones(3, 2) for key in inputs}
    dynamic = {key: {0: torch.export.Dim("n")} for key in inputs}
    exported = torch.export.export(model, (), given, dynamic_shapes=dynamic).module()
    assert exported(a=torch.ones(5, 2), b=torch.zeros(5, 2)).sum() == 10


def test_a_mistake_after_a_nested_model_names_that_model():
    x = rv.Input("batch 6")
    with pytest.raises(rv.ShapeError, match=r"4 comes from model_0, Model .* given \(batch, 6\)"):
        rv.Sequential("n 6", L.Dense(4))(x) + x


def test_shapes_written_as_in_keras_get_the_fix():
    with pytest.raises(rv.ShapeError, match="if axis 0 is the batch"):
        rv.Sequential((784,), L.Dense(2))(torch.ones(5, 784))
    with pytest.raises(rv.ShapeError, match="an unnamed axis"):
        rv.Input((None, 4)) - rv.Input((None, 4))
