import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import functional as oracle
from torch.testing import assert_close

from ranvier import ShapeError, functional as F

JACOBIANS = [F.jacfwd, F.jacrev]
TRANSFORMS = [F.grad, F.value_and_grad, F.hessian, *JACOBIANS]


def cubes(x):
    return (x**3).sum()


class TestGrad:
    def test_an_int_gives_one_result_and_a_sequence_a_tuple(self):
        def fn(pair, text, c, *, scale):
            return scale * pair[0] * pair[1]["b"] * c

        args = (2.0, {"b": np.float32(3), "none": None}), "unused", torch.tensor(5.0)
        first = (15, {"b": 10, "none": None})
        assert F.grad(fn)(*args, scale=1) == first
        assert F.grad(fn, [0])(*args, scale=1) == (first,)
        assert F.grad(fn, (2, 0, 2))(*args, scale=1) == (6, first, 6)
        assert F.grad(lambda pair: pair[0] * pair[1])((2.0, 3.0)) == (3, 2)
        assert F.grad(cubes, (0,))(torch.tensor(1.0)) == (3,)

    def test_a_container_of_scalars_is_summed(self):
        value, slope = F.value_and_grad(lambda x: {"a": x**2, "b": [x[None], 7]})(3.0)
        assert value == {"a": 9, "b": [3, 7]}
        assert slope == 7

    def test_aux_may_hold_anything(self):
        def fn(x):
            return x**2, {"twice": 2 * x, "note": "text", "count": torch.tensor(1)}

        aux = {"twice": 6, "note": "text", "count": 1}
        assert F.grad(fn, has_aux=True)(3.0) == (6, aux)
        assert F.value_and_grad(fn, has_aux=True)(3.0) == ((9, aux), 6)
        assert F.jvp(fn, (3.0,), (1.0,), has_aux=True) == (9, 6, aux)
        assert F.vjp(fn, 3.0, has_aux=True)[2] == aux

    def test_an_unused_argument_gets_zeros(self):
        assert F.grad(lambda x, y: x, (0, 1))(1.0, 2.0) == (1, 0)
        assert F.grad(lambda x: torch.ones(()))(2.0) == 0

    def test_a_term_that_is_no_longer_a_tensor_is_refused(self):
        with pytest.raises(TypeError, match=r"output at \['penalty'\] is float, not a tensor"):
            F.grad(lambda x: {"loss": x**2, "penalty": x.abs().item()})(2.0)

    def test_it_composes_with_itself_with_vmap_and_with_backward(self):
        assert F.grad(F.grad(cubes))(2.0) == 12
        assert F.grad(lambda x: F.value_and_grad(cubes)(x)[0])(2.0) == 12
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        torch.vmap(F.grad(cubes))(x).sum().backward()
        assert x.grad.tolist() == [6, 12]
        with torch.no_grad():
            assert F.grad(cubes)(x).tolist() == [3, 12]

    @pytest.mark.parametrize(
        ("output", "message"),
        [
            (torch.ones(2), r"got shape \(2,\)\n"),
            ({"loss": [1.0, np.ones((1, 1))]}, r"got shape \(1, 1\) at \['loss'\]\[1\]"),
            ((1.0, "text"), r"got str at \[1\]\n.*has_aux"),
            (None, "got None"),
        ],
    )
    def test_any_other_output_is_refused(self, output, message):
        with pytest.raises(ShapeError, match=message):
            F.validate_scalar_output(output)
        with pytest.raises(ShapeError, match=message):
            F.grad(lambda x: output)(1.0)

    def test_the_pieces(self):
        F.validate_scalar_output([1, 2.0, np.float32(1), np.ones(1), torch.ones(())])
        assert F.select_gradients_by_argnums(("a", "b"), [("x", "y")], 0) == ("a", "b")
        assert F.select_gradients_by_argnums(("a", "b"), ["x", "y"], 0) == "a"
        assert F.create_ones_like_cotangent([torch.zeros(()), 5, "a"]) == [1, 5, "a"]


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_mistakes_are_explained(transform):
    for index in (2, -1):
        with pytest.raises(ValueError, match=f"argnums {index} is out of range .* 2 positional"):
            transform(torch.mul, index)(1.0, 2.0)
    with pytest.raises(TypeError, match=r"argument 0 at \['step'\] is int64"):
        transform(cubes)({"step": torch.tensor(1)})
    with pytest.raises(ValueError, match=r"has_aux needs a pair \(output, aux\), got Tensor"):
        transform(cubes, has_aux=True)(torch.ones(2))


@pytest.mark.parametrize("leave", [torch.Tensor.item, lambda x: np.array(x.item())])
def test_an_output_that_is_no_longer_a_tensor_is_refused(leave):
    def fn(x):
        return leave(cubes(x))

    calls = [transform(fn) for transform in TRANSFORMS]
    for call in (*calls, lambda x: F.vjp(fn, x), lambda x: F.jvp(fn, [x], [x])):
        with pytest.raises(TypeError, match=r"not a tensor.*leave out \.item\(\)"):
            call(torch.ones(2))


def test_directions_pair_by_key_and_must_fit():
    def fn(p):
        return {"sum": p["a"] + p["b"], "product": p["a"] * p["b"]}

    point = {"a": 2.0, "b": 3.0}
    assert F.jvp(fn, [point], [{"b": 10.0, "a": 1.0}])[1] == {"sum": 11, "product": 23}
    _, pullback = F.vjp(fn, point)
    assert pullback({"product": 10.0, "sum": 1.0}) == ({"a": 31, "b": 21},)
    with pytest.raises(ShapeError, match=r"cotangent of shape \(\) at \['sum'\], got \(2,\)"):
        pullback({"product": 1.0, "sum": torch.ones(2)})
    with pytest.raises(TypeError, match="must be tuples"):
        F.jvp(cubes, torch.ones(2), torch.ones(2))


@pytest.mark.parametrize("jacobian", JACOBIANS)
class TestJacobians:
    def test_the_outputs_shape_comes_first(self, jacobian):
        result = jacobian(lambda x: x**3)(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
        assert_close(result, torch.diag(torch.tensor([3.0, 12, 27, 48])).reshape(2, 2, 2, 2))

    @pytest.mark.parametrize("chunk_size", [None, 1, 4, 100])
    def test_nesting_is_output_then_argument(self, jacobian, chunk_size):
        def plain(w, x, s):
            return (w @ x).sin() * s, x.sum()

        def nested(params, s):
            y, total = plain(params["w"], params["x"], s)
            return {"y": y, "total": [total]}, {"seen": y}

        w, x, s = torch.randn(2, 3), torch.randn(3), torch.tensor(2.0)
        rows = [({"w": a, "x": b}, c) for a, b, c in oracle.jacobian(plain, (w, x, s))]
        result, aux = jacobian(nested, (0, 1), True, chunk_size=chunk_size)({"w": w, "x": x}, s)
        assert_close(result, {"y": rows[0], "total": [rows[1]]})
        assert_close(aux, {"seen": plain(w, x, s)[0]})

    def test_chunks_bound_the_largest_allocation(self, jacobian):
        def largest(chunk_size):
            with torch.profiler.profile(profile_memory=True) as profile:
                jacobian(lambda x: x.outer(wide).sin().sum(1), chunk_size=chunk_size)(x)
            return max(event.self_cpu_memory_usage for event in profile.events())

        x, wide = torch.ones(16), torch.ones(500)
        assert largest(4) <= largest(None) / 3

    def test_constant_outputs_get_zeros(self, jacobian):
        result = jacobian(lambda x: (1.0, x.argmax(), torch.ones(3)))(torch.ones(2))
        assert_close(result, (torch.zeros(2), torch.zeros(2), torch.zeros(3, 2)))
        assert_close(jacobian(jacobian(torch.sum))(torch.ones(2)), torch.zeros(2, 2))

    def test_arguments_that_share_memory_are_independent(self, jacobian):
        rows, expanded = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor(2.0).expand(2)
        for a, b in [rows, (rows[0], rows[0]), (expanded, expanded)]:
            assert_close(jacobian(torch.mul, (0, 1))(a, b), (b.diag(), a.diag()))

    def test_empty_tensors(self, jacobian):
        assert jacobian(torch.sin)(torch.ones(0, 2)).shape == (0, 2, 0, 2)

    @pytest.mark.parametrize("chunk_size", [0, 1.5])
    def test_a_bad_chunk_size_is_refused_at_once(self, jacobian, chunk_size):
        with pytest.raises(ValueError, match="chunk_size must be a positive integer"):
            jacobian(torch.sin, chunk_size=chunk_size)


def test_a_hessian_is_nested_by_both_arguments():
    def fn(x, y):
        return cubes(x) * y.exp().sum()

    x, y = torch.randn(2), torch.randn(3)
    result, aux = F.hessian(lambda x, y: (fn(x, y), "aux"), (0, 1), has_aux=True)(x, y)
    assert_close(result, oracle.hessian(fn, (x, y)))
    assert aux == "aux"


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(3, 2, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


class Attention(nn.Module):
    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(x[None], x[None], x[None])[0]


MODULES = {
    "batch norm": lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(2), nn.Tanh()),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 3), nn.Tanh()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "attention": Attention,
}


def reseeded(function, *args):
    torch.default_generator.manual_seed(1)
    return function(*args)


@pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
def test_transforms_work_through_modules_and_leave_them_untouched(make):
    module, x = make(), torch.randn(2, 2, 3)
    twin, buffers = copy.deepcopy(module), list(module.buffers())

    def fresh(x):
        # The fused attention kernel has no second derivative.
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            return copy.deepcopy(twin)(x)

    def check(ours, expected):
        assert_close(reseeded(ours, x), expected, rtol=1e-3, atol=1e-4)

    jacobian = reseeded(oracle.jacobian, fresh, x)
    hessian = reseeded(oracle.hessian, lambda x: cubes(fresh(x)), x)
    for chunk_size in (None, 5):
        check(F.jacfwd(module, chunk_size=chunk_size), jacobian)
        check(F.jacrev(module, chunk_size=chunk_size), jacobian)
        check(F.hessian(lambda x: cubes(module(x)), chunk_size=chunk_size), hessian)
    check(lambda x: F.jvp(module, (x,), (x,))[1], torch.tensordot(jacobian, x, 3))
    slope = F.grad(lambda x: cubes(module(x)))
    check(slope, reseeded(oracle.jacobian, lambda x: cubes(fresh(x)), x))
    check(F.grad(lambda x: slope(x).sum()), hessian.sum((0, 1, 2)))

    assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(a is b for a, b in zip(module.buffers(), buffers, strict=True))
    assert all(parameter.grad is None for parameter in module.parameters())


def test_a_failure_leaves_nothing_behind():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(5, 1))
    params, apply = F.as_function(module)
    mean = module[0].running_mean
    for fn in (module, lambda x: apply(params, x)):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            F.jacfwd(fn)(torch.randn(3, 2))
    assert module[0].running_mean is mean and not mean.any()
    module[0](torch.randn(3, 2))
    assert mean.all()


def test_another_threads_modules_still_update():
    other = nn.BatchNorm1d(2)

    def fn(x):
        thread = threading.Thread(target=lambda: other(torch.randn(3, 2)))
        thread.start()
        thread.join()
        return x

    F.grad(fn)(1.0)
    assert other.num_batches_tracked == 1


@pytest.mark.parametrize("name", ["jacfwd", "jacrev", "grad", "hessian", "jvp"])
def test_transforms_compile_to_one_graph(name):
    module, x = nn.Sequential(nn.BatchNorm1d(2), nn.Tanh()), torch.randn(3, 2)
    fn = {
        "jacfwd": F.jacfwd(module, chunk_size=4),
        "jacrev": lambda x: F.jacrev(lambda p: ({"y": p["x"] ** 2}, "aux"), 0, True)({"x": x})[0],
        "grad": F.value_and_grad(lambda x: cubes(module(x))),
        "hessian": F.hessian(cubes),
        "jvp": lambda x: (F.jvp(torch.sin, (x,), (x,)), F.vjp(torch.sin, x)[1](x)),
    }[name]
    assert_close(torch.compile(fn, fullgraph=True, backend="aot_eager")(x), fn(x))
    assert module[0].num_batches_tracked == 0


class TestAsFunction:
    def test_gradients_equal_backward_with_tied_and_frozen_weights(self):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 2))
        model[3].weight = model[0].weight
        model[1].requires_grad_(False)
        params, apply = F.as_function(model)
        assert list(params) == ["0.weight", "0.bias", "3.bias"]
        x = torch.randn(5, 2)
        gradients = F.grad(lambda params: cubes(apply(params, x)))(params)
        apply(params, x)
        assert model[1].num_batches_tracked == 0
        cubes(model(x)).backward()
        assert_close(gradients, {name: model.get_parameter(name).grad for name in params})

    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
    def test_per_sample_gradients_through_a_recurrent_layer(self, kind):
        model, x = Recurrent(kind), torch.randn(4, 1, 2, 3)
        params, apply = F.as_function(model)
        each = torch.vmap(F.grad(lambda p, x: cubes(apply(p, x))), (None, 0))(params, x)
        cubes(model(x[2])).backward()
        expected = {name: parameter.grad for name, parameter in model.named_parameters()}
        assert_close(F.deep_new(each, lambda gradient: gradient[2]), expected)

    def test_wrong_parameters_are_refused(self):
        _, apply = F.as_function(nn.Linear(2, 2))
        with pytest.raises(ValueError, match="did you mean 'weight'"):
            apply({"weights": torch.ones(2, 2)}, torch.ones(2))
        with pytest.raises(ShapeError, match=r"bias of shape \(2,\), got \(1,\)"):
            apply({"bias": torch.ones(1)}, torch.ones(2))
        with pytest.raises(TypeError, match="expected the parameters first"):
            apply(torch.ones(2))


def test_numpy_integers_serve_as_argnums_and_chunk_size():
    assert F.grad(torch.mul, np.int64(1))(2.0, 3.0) == 2
    assert F.jacrev(torch.mul, np.arange(2), chunk_size=np.int64(1))(2.0, 3.0) == (3, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_forward_mode_keeps_a_scalars_dtype(dtype):
    x, slope = torch.ones((), dtype=dtype), torch.tensor(2.5, dtype=dtype)
    assert_close(F.jvp(lambda x: 2.5 * x, (x,), (1.0,))[1], slope)
    assert_close(F.jacfwd(lambda x: 2.5 * x)(x), slope)


def test_forward_mode_leaves_its_arguments_unchanged():
    x, tangent = torch.tensor([-1.0, 2.0]), torch.ones(2)
    assert F.jacfwd(torch.relu_, chunk_size=1)(x).tolist() == [[0, 0], [0, 1]]
    assert F.jvp(torch.relu_, (x,), (tangent,))[1].tolist() == [0, 1]
    assert (x.tolist(), tangent.tolist()) == ([-1, 2], [1, 1])


@pytest.mark.parametrize("transform", [F.grad, F.value_and_grad, F.jacrev, F.hessian])
def test_reverse_mode_refuses_a_complex_output(transform):
    with pytest.raises(TypeError, match="expected real outputs"):
        transform(lambda x: x * 1j)(1.0)


def test_a_module_as_the_argument_names_as_function():
    with pytest.raises(TypeError, match="argument 0 is Linear.*as_function"):
        F.grad(lambda module: module.bias)(nn.Linear(1, 1))
