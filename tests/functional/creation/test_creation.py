import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays
from torch.testing import assert_close

from ranvier import functional as F

sizes, diagonals = st.integers(0, 5), st.integers(-6, 6)
numbers = st.integers(-20, 20) | st.floats(-20, 20).map(lambda x: round(x, 2))
steps = numbers.filter(lambda step: abs(step) > 0.05)
dtypes = st.sampled_from(["bool", "int32", "int64", "float32", "float64"])


def data(low, high):
    shapes = arrays.array_shapes(min_dims=low, max_dims=high, min_side=0, max_side=4)
    values = st.builds(lambda shape: np.arange(np.prod(shape, dtype=int)).reshape(shape), shapes)
    return st.builds(lambda x, dtype: np.array(x + 1, dtype).T, values, dtypes)


def assert_same(ours, theirs):
    assert_close(ours, torch.from_numpy(np.array(theirs)), rtol=1e-6, atol=1e-12)


shapes = sizes | st.lists(sizes, max_size=3)
FROM_SIZES = {
    "zeros": [shapes],
    "ones": [shapes],
    "full": [shapes, numbers],
    "identity": [sizes],
    "eye": [sizes, st.none() | sizes, diagonals],
    "tri": [sizes, st.none() | sizes, diagonals],
    "linspace": [numbers, numbers, st.integers(0, 12), st.booleans()],
    "zeros_like": [data(0, 3)],
    "ones_like": [data(0, 3)],
    "full_like": [data(0, 3), numbers],
    "ascontiguousarray": [data(0, 3)],
}
FROM_DATA = {
    "tril": [data(1, 3), diagonals],
    "triu": [data(1, 3), diagonals],
    "diag": [data(1, 2), diagonals],
    "diagflat": [data(0, 3), diagonals],
    "copy": [data(0, 3)],
    "full_like": [data(0, 3), numbers],
}


@pytest.mark.parametrize("name", FROM_SIZES)
@given(source=st.data(), dtype=dtypes)
def test_numpys_results_in_a_given_dtype(name, source, dtype):
    args = source.draw(st.tuples(*FROM_SIZES[name]))
    if name == "linspace" and dtype == "bool":
        dtype = "float64"
    ours = getattr(F, name)(*args, dtype=getattr(torch, dtype))
    assert_same(ours, getattr(np, name)(*args, dtype=dtype))


@pytest.mark.parametrize("name", FROM_DATA)
@given(source=st.data())
def test_numpys_results_in_the_inputs_dtype(name, source):
    args = source.draw(st.tuples(*FROM_DATA[name]))
    assert_same(getattr(F, name)(*args), getattr(np, name)(*args))


@given(numbers, numbers, steps, st.sampled_from(["int64", "float64"]))
def test_arange_equals_numpys(start, stop, step, dtype):
    ours = F.arange(start, stop, step, getattr(torch, dtype))
    assert_same(ours, np.arange(start, stop, step, dtype=dtype))


def test_ranges_are_exact_where_float32_is_not():
    assert F.arange(2**60, 2**60 + 3).tolist() == [2**60, 2**60 + 1, 2**60 + 2]
    assert len(F.arange(1, 1.3, 0.1)) == len(np.arange(1, 1.3, 0.1))
    assert F.linspace(0.1, 0.7, 7, dtype=torch.float64)[-1].item() == 0.7
    assert F.arange(2, dtype=torch.bool).tolist() == [False, True]


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("endpoint", [True, False])
def test_linspace_between_arrays(axis, endpoint):
    args = np.array([[0.0], [1.0]]), np.array([3.0, 4.0, 5.0]), 4, endpoint, True
    for pair in zip(F.linspace(*args, axis=axis), np.linspace(*args, axis=axis), strict=True):
        assert_same(*pair)


@given(st.lists(data(0, 2), max_size=3), st.sampled_from(["xy", "ij"]), st.booleans())
def test_meshgrid_equals_numpys(vectors, indexing, sparse):
    options = {"indexing": indexing, "sparse": sparse}
    for ours, theirs in zip(
        F.meshgrid(*vectors, **options), np.meshgrid(*vectors, **options), strict=True
    ):
        assert_same(ours, theirs)
        assert ours.is_contiguous()


@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_the_default_dtype_follows_the_kind_of_the_arguments(default):
    torch.set_default_dtype(default)
    try:
        floats = [F.empty(1), F.full(1, 1.0), F.arange(0, 2, 0.5), F.linspace(0, 1), F.tri(1)]
    finally:
        torch.set_default_dtype(torch.float32)
    assert {x.dtype for x in floats} == {default}
    assert F.full(1, 1).dtype == F.arange(2).dtype == F.diag([1]).dtype == torch.int64
    assert F.full(1, True).dtype == F.arange(False, True).dtype == torch.bool


@pytest.mark.parametrize(
    "call",
    [
        *[(name, 2) for name in ("empty", "zeros", "ones", "arange", "eye", "identity", "tri")],
        *[(name, np.ones(2)) for name in ("empty_like", "tril", "diag", "copy", "as_contiguous")],
        ("full", 2, [1, 2]),
        ("full_like", np.ones(2), torch.tensor(1)),
        ("arange", 2.0),
        ("linspace", 0, 1),
        ("empty_reduced", (2, 3)),
        ("from_data", bytearray(4), 2),
    ],
    ids=lambda call: call[0],
)
@pytest.mark.parametrize("dtype", [torch.float16, np.float16, np.dtype("f2")])
def test_dtype_and_device_are_respected(call, dtype):
    result = getattr(F, call[0])(*call[1:], dtype=dtype, device="meta")
    assert result.is_meta and result.dtype == torch.float16


DIFFERENTIABLE = {
    "diag of a wide matrix": lambda x: F.diag(x, 1),
    "diag of a tall matrix": lambda x: F.diag(x.T, -1),
    "diagflat": lambda x: F.diagflat(x, -1),
    "tril of a vector": lambda x: F.tril(x[0]),
    "triu": lambda x: F.triu(x, 1),
    "full": lambda x: F.full((2, 2, 3), x),
    "full_like": lambda x: F.full_like(x, x[0, 0]),
    "linspace": lambda x: F.linspace(x[0], x[1], 3),
    "meshgrid": lambda x: torch.stack(F.meshgrid(*x)),
    "copy of a list": lambda x: F.copy([x[1], x[0]]),
    "ascontiguousarray": lambda x: F.ascontiguousarray(x.T),
}


def test_gradients_agree_with_finite_differences():
    x = torch.rand(2, 3, dtype=torch.float64, requires_grad=True)
    others = [
        lambda x: F.arange(x[0, 0], 5, x[0, 1] + 1),
        lambda x: F.from_data(x, (2, 2), strides=(8, 8), offset=8),
    ]
    for function in [*DIFFERENTIABLE.values(), *others]:
        assert function(x).requires_grad
        assert torch.autograd.gradcheck(function, x)


def test_routines_compile_to_one_graph():
    def work(x):
        n = x.shape[1]
        made = [F.arange(n), F.arange(0, 1, 0.3), F.linspace(0, 1, n), F.eye(n, k=1), F.zeros(n)]
        return made, [function(x) for function in DIFFERENTIABLE.values()]

    x = torch.rand(2, 3)
    assert_close(torch.compile(work, fullgraph=True, dynamic=True, backend="eager")(x), work(x))


def test_like_routines_serve_containers():
    tree = {"w": torch.zeros(2, dtype=torch.float16), "rest": (3, None, np.zeros(1))}
    filled = {"w": torch.ones(2).half(), "rest": (torch.tensor(1), None, torch.ones(1).double())}
    assert_close(F.ones_like(tree), filled)
    assert_close(F.fulls_like(tree, 1), filled)
    assert F.empty_like(tree, shape=(4, 1))["w"].shape == (4, 1)
    with pytest.raises(TypeError, match="zeros_like: expected tensors, arrays or numbers, got str"):
        F.zeros_like(["text"])


def test_copies_are_made_only_where_promised():
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    plain = F.copy(x)
    assert plain.is_contiguous() and F.copy(plain).data_ptr() != plain.data_ptr()
    assert F.as_contiguous(plain, torch.float32) is F.ascontiguousarray(plain) is plain
    assert F.as_contiguous(x, torch.float64).is_contiguous()
    assert F.as_contiguous(1.0).shape == ()
    assert F.copy(np.arange(3)[::-1]).tolist() == [2, 1, 0]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), max_size=3), st.integers(0, 5))
def test_from_data_reads_what_numpy_reads_and_needs_exactly_required_bytes(axes, offset):
    shape, strides = [size for size, _ in axes], [2 * step for _, step in axes]
    layout = {"strides": strides, "offset": offset}
    buffer = bytearray(range(F.required_bytes(shape, torch.int16, **layout)))
    expected = np.ndarray(shape, np.int16, buffer, offset, strides)
    assert_same(F.from_data(buffer, shape, torch.int16, **layout), expected)
    if expected.size:
        with pytest.raises(ValueError):
            np.ndarray(shape, np.int16, buffer[:-1], offset, strides)
        with pytest.raises(ValueError, match=f"needs {len(buffer)} bytes"):
            F.from_data(buffer[:-1], shape, torch.int16, **layout)


@pytest.mark.parametrize("make", [bytearray, lambda n: np.zeros(n, np.uint8), None])
def test_from_data_is_a_view(make):
    buffer = make(8) if make else torch.zeros(12, dtype=torch.uint8)[4:]
    F.from_data(buffer, 1, torch.int16, offset=2).fill_(-1)
    assert list(map(int, buffer)) == [0, 0, 255, 255, 0, 0, 0, 0]


def test_from_data_protects_its_buffer():
    constant, growable = bytes(4), bytearray(4)
    F.from_data(constant, 4).fill_(1)
    assert not any(constant)
    view = F.from_data(growable, 4)
    with pytest.raises(BufferError):
        growable.clear()
    assert view.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("dim", "keepdim", "shape", "strides"),
    [
        ((0, -1), True, (1, 3, 1), (0, 1, 0)),
        (1, False, (2, 4), (4, 1)),
        (None, True, (1, 1, 1), (0, 0, 0)),
        ((), True, (2, 3, 4), (12, 4, 1)),
    ],
)
def test_empty_reduced(dim, keepdim, shape, strides):
    result = F.empty_reduced(torch.ones(2, 3, 4).int(), dim, keepdim)
    assert (result.shape, result.stride(), result.dtype) == (shape, strides, torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: F.arange(0, 1, 0), "arange: step must not be zero"),
        (lambda: F.arange(float("inf")), "arange: cannot count"),
        (lambda: F.arange(3, dtype=torch.bool), "at most 2 values, but this has 3"),
        (lambda: F.arange(300, dtype=torch.uint8), "uint8 cannot hold"),
        (lambda: F.linspace(0, 1, -1), "linspace: .*negative"),
        (lambda: F.linspace([0, 1], [1, 2, 3]), "linspace: cannot combine"),
        (lambda: F.zeros((2, -1)), r"zeros: .*negative, got \(2, -1\)"),
        (lambda: F.eye(2, -1), "eye: .*negative"),
        (lambda: F.full(3, [1, 2]), r"cannot broadcast fill_value \(2,\) to \(3,\)"),
        (lambda: F.diag(torch.ones(2, 2, 2)), "diag: .*got rank 3"),
        (lambda: F.tril(1.0), r"tril: .*got shape \(\)"),
        (lambda: F.meshgrid([1], indexing="yx"), "unknown indexing 'yx'"),
        (lambda: F.empty_reduced((2,), 1), "empty_reduced: dim 1 is out of range"),
        (lambda: F.from_data(bytes(4), 2, strides=(-1,), offset=2), "strides must not be neg"),
        (lambda: F.from_data(bytes(4), 2, offset=-1), "offset must not be negative"),
        (lambda: F.from_data(bytes(9), 2, torch.int16, strides=(3,)), "multiples of 2"),
        (lambda: F.from_data(torch.ones(9)[:2], 3), "needs 12 bytes, but the buffer has 8"),
        (lambda: F.from_data(torch.ones(2, 2).T, 4), "must be contiguous"),
        (lambda: F.from_data(torch.ones(2), 1, offset=1), "not aligned"),
    ],
)
def test_a_mistake_is_a_clear_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_arange_takes_stop_alone_and_widens_any_integer():
    for values in (F.arange(stop=3), F.arange(np.int8(3)), F.arange(torch.tensor(3).int())):
        assert_close(values, torch.tensor([0, 1, 2]))
    with pytest.raises(TypeError, match="expected a stop"):
        F.arange(step=2)


def test_bfloat16_has_a_name_like_numpys_dtypes():
    assert F.zeros(1, "bfloat16").dtype == torch.bfloat16


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.zeros(None),
        lambda: F.zeros(np.float32(2)),
        lambda: F.linspace(0, 1, (2, 3)),
        lambda: F.required_bytes(2, offset=1.5),
    ],
)
def test_sizes_and_offsets_must_be_whole(call):
    with pytest.raises(TypeError, match="must be (integers|a whole number)"):
        call()
