"""`Wrap`, `build`, and torch modules called straight on symbols."""

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "module",
    [
        nn.Linear(4, 4),
        nn.Dropout(),
        nn.Dropout().eval(),
        nn.ReLU(inplace=True),
        nn.BatchNorm1d(4),
        nn.GRU(4, 4),
        nn.Sequential(L.Dense(4)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_a_torch_module_on_a_symbol_is_an_error_that_names_wrap(module):
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    for call in (module, module.forward):
        with pytest.raises(TypeError, match=f"{type(module).__name__} is a plain .* L.Wrap"):
            call(rv.Input("b 4"))
    torch.testing.assert_close(dict(module.state_dict()), before)


def test_a_wrapped_module_gets_formulas_and_requirements_and_is_not_changed():
    stack = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3))
    x, state = rv.Input("b 3 h 8"), torch.get_rng_state()
    y = L.Wrap(stack)(x)
    assert str(y.shape) == "(b, 2, (h+1)//2-2, 2)"
    assert stack[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)
    model = rv.Model(x, y).eval()
    for size in [(1, 3, 5, 8), (40, 3, 301, 8)]:
        data = torch.randn(size)
        torch.testing.assert_close(model(data), stack(data))
    with pytest.raises(rv.ShapeError, match=r"wrap_0[\s\S]*for h is 5"):
        model(torch.ones(1, 3, 4, 8))


def test_a_wrapped_module_follows_the_models_mode():
    model, x = rv.Sequential("b 100", nn.Dropout()), torch.ones(1, 100)
    assert (model(x) == 0).any()
    assert torch.equal(model.eval()(x), x)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_wrapped_recurrent_module_keeps_its_length_named(kind):
    x = rv.Input("b t 3")
    outputs = L.Wrap(kind(3, 4, 2, batch_first=True, bidirectional=True))(x)
    assert str(outputs[0].shape) == "(b, t, 8)"
    assert rv.Model(x, outputs[0])(torch.ones(2, 5, 3)).shape == (2, 5, 8)


def test_a_short_position_table_becomes_a_requirement():
    table = torch.ones(16, 2)
    model = rv.Sequential("b t 2", Calls(lambda x: x + table[: x.shape[1]]))
    assert model(torch.ones(1, 16, 2)).sum() == 64
    with pytest.raises(rv.ShapeError, match="for t is 16"):
        model(torch.ones(1, 17, 2))


@pytest.mark.parametrize(
    ("module", "says"),
    [
        (nn.Sequential(nn.ReLU(), nn.Linear(5, 2)), r"\(b, t, 4\)[\s\S]*module.1, Linear"),
        (Calls(lambda x: x + x.transpose(0, 1)), r"cannot take \(b, t, 4\)"),
        (Calls(lambda x: x[: int(x.shape[0]) // 2]), r"b as a plain number[\s\S]*output_shape"),
        (Calls(lambda x: x if x.sum() > 0 else -x), r"input's values[\s\S]*output_shape"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_its_line(module, says):
    with pytest.raises(rv.ShapeError, match=says):
        L.Wrap(module)(rv.Input("b t 4"))


def test_a_stated_shape_replaces_the_trace():
    sign = L.Wrap(Calls(lambda x: x if x.sum() > 0 else -x), output_shape=lambda x: x.shape)
    assert rv.Sequential("b", sign)(-torch.ones(2)).tolist() == [1, 1]


def test_a_lazy_module_is_refused():
    with pytest.raises(TypeError, match="lazy parameters"):
        L.Wrap(nn.LazyLinear(2))(rv.Input("b 4"))


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.norm = L.Embedding(9, 4), nn.BatchNorm1d(8)
        self.hidden, self.extra = L.Dense(4), L.Dense(4)

    def forward(self, tokens, extra=True):
        x = self.words(tokens)
        x = self.hidden(self.norm(torch.cat([x.mean(1), x[:, 0]], 1)))
        self.last = self.extra(x) if extra else x
        return self.last @ self.words.weight.T


@pytest.mark.parametrize(
    "example", ["b t: int64", rv.Input("b t: int"), torch.zeros(2, 3, dtype=torch.int64)], ids=type
)
def test_build_gives_a_handwritten_module_its_weights_and_nothing_else(example):
    module = Handwritten()
    assert rv.build(module, example, seed=0) is module
    assert module.hidden.weight.shape == (4, 8)
    assert module.norm.num_batches_tracked == 0
    assert not hasattr(module, "last")
    assert module(torch.zeros(2, 5, dtype=torch.int64)).shape == (2, 9)
    assert torch.equal(module.extra.weight, rv.build(Handwritten(), example, seed=0).extra.weight)


def test_build_lists_the_layers_that_it_did_not_reach():
    with pytest.raises(ValueError, match=r"did not reach extra, Dense\(4\)"):
        rv.build(Handwritten(), "b t: int64", kwargs={"extra": False})


def test_build_names_the_layer_that_does_not_fit():
    with pytest.raises(rv.ShapeError, match=r"module.2, Conv\(2, 5\): a window of 5"):
        rv.build(nn.Sequential(L.Conv(8, 5), nn.ReLU(), L.Conv(2, 5)), ("batch", 4, 7, 7))


@pytest.mark.parametrize(
    ("layer", "x"), [(L.Dense(2), torch.ones(1, 2)), (L.Embedding(2, 2), torch.tensor([1]))]
)
def test_an_unbuilt_layer_on_data_names_build(layer, x):
    with pytest.raises(RuntimeError, match=r"no weights yet. Call rv.build"):
        layer(x)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (nn.MaxPool1d(2), "(b, 4, t//2)"),
        (nn.BatchNorm1d(4, momentum=None), "(b, 4, t)"),
        (Calls(lambda x: nn.PixelUnshuffle(2)(x[:, None])), "(b, 4, 2, t//2)"),
        (Calls(lambda x: x.view(len(x), -1)), "(b, 4*t)"),
        (Calls(lambda x: torch.stack([x[..., i] for i in range(x.shape[2])], 1)), "(b, t, 4)"),
        (torch.compile(nn.ReLU(), backend="eager"), "(b, 4, t)"),
    ],
    ids=["MaxPool1d", "BatchNorm1d", "PixelUnshuffle", "len", "loop", "compiled"],
)
def test_a_wrapped_module_keeps_its_axes_named(module, shape):
    assert str(L.Wrap(module)(rv.Input("b 4 t")).shape) == shape


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x[:, :8] if x.shape[1] > 8 else x, (2, 9), (2, 7)),
        (lambda x: x[:, :, None].squeeze(), (2, 3), (1, 3)),
    ],
)
def test_sizes_at_which_the_traced_shape_would_be_wrong_are_refused(function, good, bad):
    model = rv.Sequential("b t", Calls(function))
    assert model(torch.ones(good)).shape == function(torch.ones(good)).shape
    with pytest.raises(rv.ShapeError, match="wrap_0"):
        model(torch.ones(bad))


def test_composing_under_autocast_gives_ordinary_weights():
    with torch.autocast("cpu", torch.bfloat16):
        model = rv.Sequential("b 4", nn.Linear(4, 4), L.Dense(2))
    assert model.dense_0.weight.dtype == torch.float32


def patches(x):
    b, c, h, w = x.shape
    return x.reshape(b, c, h // 4, 4, w // 4, 4).permute(0, 2, 4, 3, 5, 1).flatten(3)


@pytest.mark.parametrize(
    ("module", "shape"),
    [
        (Calls(patches), "(b, h//4, w//4, 48)"),
        (Calls(lambda x: x.view(*x.shape[:3], -1, 4)), "(b, 3, h, w//4, 4)"),
        (nn.Unflatten(-1, (-1, 4)), "(b, 3, h, w//4, 4)"),
    ],
)
def test_a_wrapped_module_splits_a_named_axis_into_parts_of_a_fixed_size(module, shape):
    x = rv.Input("b 3 h w")
    y = L.Wrap(module)(x)
    assert str(y.shape) == shape
    model, data = rv.Model(x, y), torch.randn(1, 3, 12, 4)
    assert torch.equal(model(data), module(data))
    with pytest.raises(rv.ShapeError, match="for w are 4 and 8"):
        model(torch.ones(1, 3, 12, 6))
