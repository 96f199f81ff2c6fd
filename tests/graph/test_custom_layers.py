import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L


class Gate(rv.Layer):
    def __init__(self, squeeze, *, name=None):
        super().__init__(name=name)
        self.down = L.Dense(squeeze, activation="relu")

    def declare(self, x):
        self.up = L.Dense(x.shape[-1], activation="sigmoid")
        self.gain = rv.Weight(x.shape[-1:], "ones")

    def forward(self, x):
        return x * self.up(self.down(x.mean(1, keepdim=True))) * (1 + self.gain)


def test_a_custom_layer_declares_weights_and_sublayers_and_is_traced():
    model, x = rv.Sequential("b t 6", Gate(2, name="gate"), seed=0), torch.randn(2, 3, 6)
    gate = model.gate
    assert gate.up.weight.shape == (6, 2)
    assert gate.extra_repr() == "2"
    torch.testing.assert_close(model(x), 2 * x * gate.up(gate.down(x.mean(1)))[:, None])


def test_a_mistake_inside_forward_is_reported_at_its_own_line():
    class Broken(rv.Layer):
        def forward(self, x):
            return x + x[..., :2]

    line = Broken.forward.__code__.co_firstlineno + 1
    says = rf"add: cannot combine .*\n  at test_custom_layers.py:{line}\n  inside broken_0"
    with pytest.raises(rv.ShapeError, match=says):
        Broken()(rv.Input("b 4"))


def test_a_sublayers_error_gives_its_path():
    gate = Gate(2)
    gate(rv.Input("b t 6"))
    with pytest.raises(rv.ShapeError, match=r"gate_0.down, Dense\(2.*expected 6 features"):
        gate(rv.Input("b t 5"))


def test_a_forward_that_needs_true_tensors_is_traced_with_fake_ones():
    class Counts(rv.Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4)

        def declare(self, x):
            self.calls = rv.Weight((), "zeros", buffer=True)
            self.head = L.Dense(3)

        def forward(self, x):
            self.calls += 1
            out = torch.zeros(x.shape[0], 8)
            out[:, :4] = self.norm(x) / x.shape[0] ** 0.5
            return self.head(out)

    model = rv.Sequential("b 4", Counts())
    assert model.counts_0.calls == model.counts_0.norm.num_batches_tracked == 0
    assert model(torch.randn(5, 4)).shape == (5, 3)
    assert model.counts_0.calls == 1


def test_a_fault_in_forward_is_not_hidden():
    class Typo(rv.Layer):
        def forward(self, x):
            return x * self.gian

    with pytest.raises(AttributeError, match="gian"):
        Typo()(rv.Input("b 4"))


def test_a_rule_may_give_several_outputs_and_requirements():
    class Halves(rv.Layer):
        def output_shape(self, x):
            if not rv.shapes.divisible(x.shape[1], 2):
                raise rv.ShapeError("expected an even length")
            half = (x.shape[0], x.shape[1] // 2)
            return {"values": rv.Spec(half, x.dtype), "signs": rv.Spec(half, torch.bool)}

        def forward(self, x):
            return {"values": x[:, ::2], "signs": x[:, 1::2] > 0}

    model = rv.Sequential("b t", Halves())
    assert model(torch.tensor([[1.0, -2]])) == {"values": 1, "signs": False}
    with pytest.raises(rv.ShapeError, match="t to be a multiple of 2"):
        model(torch.ones(1, 3))
    with pytest.raises(rv.ShapeError, match=r"Halves\(\): expected an even length"):
        Halves()(torch.ones(1, 3))


def test_a_subclass_with_its_own_forward_does_not_inherit_the_rule():
    class Pooled(L.BatchNorm):
        def forward(self, x):
            return super().forward(x).mean(-1)

    assert str(Pooled()(rv.Input("b 3 t")).shape) == "(b, 3)"


def test_tracing_leaves_the_generator_and_the_layer_as_they_were():
    class Noisy(rv.Layer):
        def forward(self, x):
            self.last = x + torch.randn(4)
            return self.last

    layer, state = Noisy(), torch.get_rng_state()
    layer(rv.Input("b 4"))
    assert torch.equal(torch.get_rng_state(), state)
    assert not hasattr(layer, "last")


@pytest.mark.parametrize("stray", [L.Dense(4), nn.Linear(4, 4)], ids=["layer", "module"])
def test_weights_that_a_layer_uses_but_does_not_hold_are_refused(stray):
    with pytest.raises(ValueError, match="without holding it"):
        L.Lambda(lambda x: stray(x))(rv.Input("b 4"))


def test_a_recurrent_torch_module_inside_a_layer_keeps_no_symbols():
    class Recurs(rv.Layer):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(4, 3, batch_first=True)

        def forward(self, x):
            return self.gru(x)[0]

    model = rv.Sequential("b t 4", Recurs())
    assert all(type(weight) is nn.Parameter for weight in model.recurs_0.gru._flat_weights)
    assert model(torch.ones(2, 5, 4)).shape == (2, 5, 3)
