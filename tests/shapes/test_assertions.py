import dataclasses
import pickle
import subprocess
import sys
from collections import UserDict, deque, namedtuple

import numpy as np
import pytest
import torch

import ranvier as rv

# For each assertion: a call that passes on x of shape (batch, 4), one that fails, and its message.
CALLS = {
    "assert_shape": (
        lambda x: rv.assert_shape(x, "batch 2*d: float"),
        lambda x: rv.assert_shape(x, (x.shape[0], 5)),
        "axis 1 is 4, not 5",
    ),
    "assert_shapes": (
        lambda x: rv.assert_shapes(a=(x, "b *d"), b=(x[:, 0], "b")),
        lambda x: rv.assert_shapes(a=(x, "b d"), b=(x[0], "b")),
        "axis 0 is 4, but b is 3 in a",
    ),
    "sizes": (
        lambda x: rv.assert_shapes(a=(x[:, 0], "*b"), sizes=rv.assert_shape(x, "*b d")),
        lambda x: rv.assert_shape(x[0], "b", sizes=rv.assert_shape(x, "b d")),
        "axis 0 is 4, but b is 3 in sizes",
    ),
    "assert_equal_shape": (
        lambda x: rv.assert_equal_shape(x, x + 1, x.shape),
        lambda x: rv.assert_equal_shape(x, x, x[0]),
        r"has shape \(4,\); they must be equal",
    ),
    "assert_equal_rank": (
        lambda x: rv.assert_equal_rank(x, 2, x[:1]),
        lambda x: rv.assert_equal_rank(x, x[0]),
        "the ranks must be equal",
    ),
    "assert_rank": (
        lambda x: rv.assert_rank(x, (2, 3)),
        lambda x: rv.assert_rank(x, 4),
        "rank 2, expected rank 4",
    ),
    "assert_min_rank": (
        lambda x: rv.assert_min_rank(x, 2),
        lambda x: rv.assert_min_rank(x, 3),
        "expected at least rank 3",
    ),
    "assert_dtype": (
        lambda x: rv.assert_dtype(x, ("int", torch.float32)),
        lambda x: rv.assert_dtype(x, torch.int64),
        "has dtype float32, expected int64",
    ),
    "assert_broadcastable": (
        lambda x: rv.assert_broadcastable(x, x[:, :1], (4,)),
        lambda x: rv.assert_broadcastable(x, x[:, 0]),
        r"cannot combine \(3, 4\) with \(3,\)",
    ),
    "assert_divisible": (
        lambda x: rv.assert_divisible(x, 2, dim=-1),
        lambda x: rv.assert_divisible(x.shape[1], 3),
        "is 4, which is not a multiple of 3",
    ),
}


@pytest.mark.parametrize("array", [torch.ones(3, 4), np.ones((3, 4), "float32")], ids=type)
@pytest.mark.parametrize("name", CALLS)
def test_an_assertion_passes_and_fails_on_tensors_and_arrays(name, array):
    passes, fails, says = CALLS[name]
    passes(array)
    with pytest.raises(rv.ShapeError, match=says):
        fails(array)


def test_compiled_assertions_leave_the_batch_free_and_add_no_work():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def checked(x):
        for passes, _, _ in CALLS.values():
            passes(x)
        return x * rv.assert_shape(x, "batch d")["d"]

    compiled = torch.compile(checked, fullgraph=True, dynamic=True, backend=backend)
    for batch in (3, 5, 9):
        assert compiled(torch.ones(batch, 4)).sum() == batch * 16
    assert len(graphs) == 1

    torch.compile(lambda x: (rv.assert_shape(x, "b 4"), -x)[1], dynamic=True, backend=backend)(
        torch.ones(3, 4)
    )
    assert sum(node.op.startswith("call") for node in graphs[1].graph.nodes) == 1


@pytest.mark.parametrize("name", CALLS)
def test_a_compiled_failure_keeps_its_message(name):
    _, fails, says = CALLS[name]
    with pytest.raises(Exception, match=f"raised exception .*ShapeError.*{says}"):
        torch.compile(fails, fullgraph=True, dynamic=True, backend="eager")(torch.ones(3, 4))


def test_without_fullgraph_a_compiled_failure_is_a_whole_shape_error():
    compiled = torch.compile(lambda x: rv.assert_broadcastable(x, (3,)), backend="eager")
    with pytest.raises(rv.ShapeError, match=r"(?s)cannot combine \(3, 4\) with \(3,\).*hint: "):
        compiled(torch.ones(3, 4))


def test_compiled_code_can_catch_a_shape_error_or_a_subclass():
    class Custom(rv.ShapeError):
        pass

    def recover(x, kind):
        try:
            raise kind("too wide", hint="narrow it")
        except rv.ShapeError as error:
            return x + 1, error.fact, error.hint, isinstance(error, kind)

    compiled = torch.compile(recover, fullgraph=True, backend="eager")
    for kind in (rv.ShapeError, Custom):
        assert compiled(torch.ones(1), kind)[1:] == ("too wide", "narrow it", True)


def test_a_failure_names_the_caller_and_the_argument():
    class Block:
        def forward(self, hidden):
            rv.assert_shape(
                hidden[0],
                "seq 64",
            )

    with pytest.raises(rv.ShapeError) as raised:
        Block().forward(torch.ones(2, 5, 32))
    expected = (
        "Block.forward: hidden[0] has shape (5, 32), expected (seq, 64): axis 1 is 32, not 64"
    )
    assert str(raised.value) == expected
    assert str(pickle.loads(pickle.dumps(raised.value))) == expected


def test_given_names_replace_those_at_the_call_site():
    with pytest.raises(rv.ShapeError, match=r"^head: logits has shape \(3,\)"):
        rv.assert_rank(torch.ones(3), 2, caller="head", name="logits")


@pytest.mark.parametrize("values", [((1, 2), (1, 2, 3)), ((1, 2, 3), (1, 2)), (2, 3), (3, 2)])
def test_equal_rank_holds_in_either_order(values):
    with pytest.raises(rv.ShapeError, match="ranks must be equal"):
        rv.assert_equal_rank(*values)


@pytest.mark.parametrize(
    ("shape", "pattern", "hint"),
    [
        ((8, 32, 32, 3), "b 3 h w", r"channels-last.*permute\(0, 3, 1, 2\)"),
        ((8, 3, 32, 32), "b h w 3", r"permute\(0, 2, 3, 1\)"),
        ((8, 64, 5), "b t 64", r"transpose\(1, 2\)"),
        ((8, 1), "b", r"squeeze\(1\)"),
        ((3, 32, 32), "b 3 h w", r"unsqueeze\(0\)"),
    ],
)
def test_a_simple_fix_is_suggested(shape, pattern, hint):
    with pytest.raises(rv.ShapeError, match=f"hint: .*{hint}"):
        rv.assert_shape(shape, pattern)


def test_known_sizes_are_held_to_returned_and_left_unchanged():
    x, known = torch.ones(2, 6), {"b": 2, "h": 13}
    for _ in range(2):
        assert rv.assert_shape(x, "b h//2", sizes=known) == known
        assert rv.assert_shape(x, "b d", sizes=known) == {"b": 2, "h": 13, "d": 6}
        assert rv.assert_shape(x, "b d") == rv.assert_shapes(x=(x, "b d"), sizes=None)
        with pytest.raises(rv.ShapeError, match=r"(?s)b is 6 in sizes.*transpose\(0, 1\)"):
            rv.assert_shape(x, "b d", sizes={"b": 6, "h": 13})
        with pytest.raises(TypeError, match="not 'b' to 2.0"):
            rv.assert_shape(x, "b d", sizes={"b": 2.0, "h": 13})
    assert known == {"b": 2, "h": 13}
    with pytest.raises(rv.ShapeError, match=r"does not broadcast to \(1, 6\) in sizes"):
        rv.assert_shapes(x=(x, "*#lead"), sizes={"lead": torch.Size([1, 6])})


def test_a_tensor_may_be_called_sizes():
    found = rv.assert_shapes(a=((2,), "n"), sizes=((3,), "m"), b=((4,), "k"))
    assert list(found.items()) == [("n", 2), ("m", 3), ("k", 4)]
    with pytest.raises(rv.ShapeError, match=r"sizes has shape \(3,\).* n is 2 in a"):
        rv.assert_shapes(a=((2,), "n"), sizes=((3,), "n"))


def test_known_sizes_of_symbols_leave_requirements_for_the_model():
    x = rv.Input("n")
    rv.assert_shape(x, "2*half", sizes={"half": x.shape[0] // 2})
    with pytest.raises(rv.ShapeError, match="assert_shape"):
        rv.Model(x, -x)(torch.ones(3))


def test_assert_finite_counts_and_locates():
    rv.assert_finite(torch.arange(3))
    scores = np.array([[0.0, np.inf], [np.nan, np.nan]])
    with pytest.raises(rv.ShapeError, match=r"scores holds 2 NaN and 1 infinite .* \(0, 1\)"):
        rv.assert_finite(scores)


@pytest.mark.parametrize("bad", [torch.tensor([1.0, torch.nan]), np.array([np.inf]), float("nan")])
@pytest.mark.parametrize(
    ("holding", "path"),
    [
        (lambda x: UserDict(w=x), "'w'"),
        (lambda x: [torch.ones(3, requires_grad=True), x], "1"),
        (lambda x: deque([x]), "0"),
        (namedtuple("Output", "loss"), "'loss'"),
        (dataclasses.make_dataclass("Output", ["loss"]), "'loss'"),
    ],
)
def test_assert_finite_names_the_leaf_of_a_container(bad, holding, path):
    others = {"name": "run", "none": None, "step": 2**80, "classes": np.array(["cat"])}
    rv.assert_finite({**others, "inner": holding(1.0)})
    state = {**others, "inner": holding(bad)}
    with pytest.raises(rv.ShapeError, match=rf"state\['inner'\]\[{path}\] holds"):
        rv.assert_finite(state)


def test_assert_finite_does_not_pass_over_a_module():
    with pytest.raises(TypeError, match="state_dict"):
        rv.assert_finite({"model": torch.nn.Linear(1, 1)})


def test_compiled_assert_finite_checks_each_run():
    def double(x):
        rv.assert_finite(x, name="x")
        rv.assert_finite({"roots": [x.sqrt(), None]})
        return 2 * x

    compiled = torch.compile(double, fullgraph=True, dynamic=True, backend="aot_eager")
    assert compiled(torch.ones(3)).sum() == 6
    with pytest.raises(RuntimeError, match="x holds NaN or infinity"):
        compiled(torch.tensor([1.0, torch.nan]))
    with pytest.raises(RuntimeError, match=r"at \['roots'\]\[0\] holds NaN"):
        compiled(torch.tensor([1.0, -1.0]))


@pytest.mark.parametrize(
    "call",
    [
        lambda: rv.assert_shape(None, "b"),
        lambda: rv.assert_shape([torch.ones(2)], "b"),
        lambda: rv.assert_shape((2,), "b: float"),
        lambda: rv.assert_equal_shape([torch.ones(2), torch.ones(3)]),
        lambda: rv.assert_equal_shape((1,), (1,), names=["a"]),
        lambda: rv.assert_shapes(x=torch.ones(2)),
        lambda: rv.assert_shapes(x=((2,), "n"), sizes=torch.ones(2)),
        lambda: rv.assert_shape((2,), "n", sizes=[2]),
        lambda: rv.assert_divisible(torch.ones(4), 2),
    ],
)
def test_a_misused_assertion_never_passes(call):
    with pytest.raises(TypeError):
        call()


def test_assertions_survive_optimized_python_with_no_source():
    program = "import ranvier as rv; rv.assert_shape((2, 3), 'b 4')"
    result = subprocess.run([sys.executable, "-O", "-c", program], capture_output=True, text=True)
    assert "assert_shape: the value has shape (2, 3), expected (b, 4)" in result.stderr
