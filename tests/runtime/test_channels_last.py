"""A model runs its convolutions channels-last, and that never shows."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch.overrides import TorchFunctionMode

import ranvier as rv
from ranvier import layers as L


class Layouts(TorchFunctionMode):
    """Notes whether each convolution gives a channels-last result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.conv2d:
            self.seen.append(result.stride(1) == 1)
        return result


def ordinary(x):
    """Contiguous, and with the strides that a convolution takes for contiguous."""
    return x.stride() == torch.empty(x.shape).stride()


def block():
    x = rv.Input("b 4 h w")
    return rv.Model(x, x + L.BatchNorm()(L.Conv(4, 3, padding="same", activation="relu")(x)))


def network(channels=3):
    layers = L.Conv(4, 3), L.BatchNorm(), L.Activation("relu"), L.MaxPool(2), block(), L.Conv(4, 2)
    return rv.Sequential(f"b {channels} h w", *layers)


@pytest.mark.parametrize("channels", [1, 3])
def test_convolutions_run_channels_last_and_give_the_plain_results(channels):
    fast = network(channels)
    plain = copy.deepcopy(fast)
    plain.model_0.conv_0.register_forward_hook(lambda *_: None)
    x, results = torch.randn(2, channels, 8, 8, requires_grad=True), []
    for model in (fast, plain):
        with Layouts() as layouts:
            y = model(x)
        assert layouts.seen == [model is fast] * 3
        y.square().sum().backward()
        results.append([y, x.grad, *(p.grad for p in model.parameters()), *model.buffers()])
        x.grad = None
        assert all(tensor.is_contiguous() for tensor in [*results[-1], *model.parameters()])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("filters", "kernel"), [(4, 3), (1, 3), (4, 6)])
def test_code_that_has_not_opted_in_gets_ordinary_tensors(filters, kernel):
    seen = []

    def look(x):
        if type(x) is torch.Tensor:
            seen.append(ordinary(x))
        return x

    class Custom(rv.Layer):
        def forward(self, x):
            return look(x)

    class Subclass(L.Conv):
        def forward(self, x):
            return look(super().forward(look(x)))

    class Foreign(nn.Module):
        def forward(self, x):
            return look(x)

    x = rv.Input("b 3 6 6")
    lookers = [Custom(), Subclass(2, 1), L.Wrap(Foreign()), L.Activation(look)]
    lookers += [L.Conv(2, 1, activation=look), lambda y: y]
    outputs = [looker(2 * L.Conv(filters, kernel)(x)) for looker in lookers]
    assert all(map(ordinary, rv.Model(x, outputs)(torch.randn(2, 3, 6, 6))))
    assert seen == [True] * 6


@pytest.mark.parametrize("path", ["batch_norm_0", "model_0", "model_0.conv_0", None])
def test_a_hook_added_at_any_time_fires_and_sees_ordinary_tensors(path):
    model, x, seen = network(), torch.randn(2, 3, 8, 8), []
    model(x)

    def hook(_, args, output):
        seen.append(ordinary(args[0]) and ordinary(output))

    register = nn.modules.module.register_module_forward_hook
    with register(hook) if path is None else model.get_submodule(path).register_forward_hook(hook):
        model(x)
    assert seen
    assert all(seen)
    with Layouts() as layouts:
        model(x)
    assert all(layouts.seen)


def test_a_replaced_layer_or_forward_is_what_runs():
    model, x = network(), torch.randn(2, 3, 8, 8)
    model(x)
    model.conv_1 = nn.Flatten()
    assert model(x).shape == (2, 36)
    model.model_0.batch_norm_0.forward = lambda x: x * torch.nan
    assert model(x).isnan().all()


def test_a_convolution_before_a_pool_can_be_parametrized_after_a_call():
    model = rv.Sequential("b 3 8 8", L.Conv(3, 1, activation="relu"), L.MaxPool(2))
    x = torch.randn(2, 3, 8, 8)
    expected = model(x)
    nn.utils.parametrizations.weight_norm(model.conv_0)
    torch.testing.assert_close(model(x), expected)


def test_dropout_draws_the_mask_that_torch_would():
    model, x = rv.Sequential("b 3 6 6", L.Conv(4, 3), L.Dropout(0.5)), torch.randn(2, 3, 6, 6)
    torch.manual_seed(0)
    dropped = model(x) == 0
    torch.manual_seed(0)
    assert torch.equal(dropped, nn.Dropout(0.5)(torch.ones(2, 4, 4, 4)) == 0)


def test_per_sample_gradients_work():
    model, x = network().eval(), torch.randn(3, 1, 3, 8, 8)

    def loss(params, sample):
        return torch.func.functional_call(model, params, sample).sum()

    grads = torch.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
    (expected,) = torch.autograd.grad(model(x[1]).sum(), model.conv_0.weight)
    torch.testing.assert_close(grads["conv_0.weight"][1], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("channels", [1, 3])
def test_several_gradients_can_go_back_at_once(channels):
    model, x = network(channels), torch.randn(2, channels, 8, 8, requires_grad=True)
    y, leaves = model(x), [x, model.conv_0.weight]
    directions = torch.randn(3, *y.shape)

    def back(direction, **options):
        return torch.autograd.grad(y, leaves, direction, retain_graph=True, **options)

    expected = [torch.stack(each) for each in zip(*map(back, directions), strict=True)]
    for actual in (back(directions, is_grads_batched=True), torch.vmap(back)(directions)):
        torch.testing.assert_close(list(actual), expected, atol=1e-3, rtol=1e-3)


def test_the_backward_pass_compiles_whole():
    model, x = network(), torch.randn(2, 3, 8, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    loss = model(x).square().sum()
    with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        loss.backward()
    torch.testing.assert_close(x.grad, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_leaves_nothing_behind_for_an_export_to_meet():
    model, x = network().eval(), torch.randn(2, 3, 8, 8)
    torch.jit.trace(model, x, check_trace=False)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


def test_gradients_that_are_asked_for_directly_are_contiguous():
    model = rv.Sequential("b 3 8 8", L.Conv(4, 3), L.ConvTranspose(4, 3), L.DepthwiseConv(3))
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    gradients = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    assert all(gradient.is_contiguous() for gradient in gradients)


def conv_then(*layers):
    return lambda: rv.Sequential("b 3 8 8", *(make() for make in layers), L.MaxPool(3, padding=1))


def shared_relu():
    x = rv.Input("b 3 8 8")
    y = L.Conv(4, 3, activation="relu")(x)
    return rv.Model(x, L.MaxPool(1)(y) + y)


@pytest.mark.parametrize(
    ("make", "rectified"),
    [
        (conv_then(lambda: L.Conv(4, 3, activation="relu")), (2, 4, 2, 2)),
        (conv_then(lambda: L.Chain(L.Conv(4, 3), L.Activation("relu"))), (2, 4, 2, 2)),
        (conv_then(lambda: L.Conv(4, 3), lambda: torch.relu), (2, 4, 2, 2)),
        (conv_then(lambda: L.Conv(4, 3, activation="gelu"), lambda: L.Conv(4, 1)), None),
        (shared_relu, (2, 4, 6, 6)),
    ],
)
def test_a_relu_moves_after_a_max_pool_only_where_that_changes_nothing(make, rectified):
    model, x, shapes = make().double(), torch.randn(2, 3, 8, 8).double(), []

    class Relus(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            shapes.extend([args[0].shape] if func is torch.relu else [])
            return func(*args, **(kwargs or {}))

    def results():
        y = model(x)
        return y, torch.autograd.grad(y.sin().sum(), [*model.parameters()])

    with Relus():
        fast = results()
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        torch.testing.assert_close(fast, results(), atol=0, rtol=0)
    assert shapes == ([rectified] if rectified else [])
