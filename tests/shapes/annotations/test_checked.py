import asyncio
import copy
import dataclasses
import inspect
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Literal, NamedTuple, NotRequired, Optional, Self, TypedDict

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch import Tensor, nn, ones
from typeguard import TypeCheckError

import ranvier as rv
from ranvier.shapes.axis_names import listeners


def shaped(pattern, **options):
    return Annotated[Tensor, rv.Shape(pattern, **options)]


def taking(*hints, returns=None):
    """A checked function of `a`, `b` and `c`, which returns `a`."""

    def function(a=None, b=None, c=None):
        return a

    function.__annotations__ = dict(zip("abc", hints, strict=False))
    if returns is not None:
        function.__annotations__["return"] = returns
    return rv.checked(function)


@rv.checked
def attend(q: shaped("b t d"), k: shaped("b s d", dtype="float")) -> shaped("b t s"):
    """Scores."""
    return q @ k.mT


class Head(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.features = features

    @rv.checked
    def forward(self, x: shaped("b {self.features}"), n: int = 2) -> shaped(
        "b {n}*{self.features}"
    ):
        return x.repeat(1, min(n, 3))


class State(NamedTuple):
    hidden: shaped("b d")
    cell: shaped("b d")


class Batch(TypedDict):
    ids: shaped("b t", dtype="int")
    mask: NotRequired[shaped("b t")]


@rv.checked
@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    image: shaped("b {channels} h w")
    label: shaped("b")
    channels: int = 3


def test_the_error_says_which_argument_bound_the_name():
    attend(ones(2, 3, 4), ones(2, 5, 4))
    with pytest.raises(rv.ShapeError) as raised:
        attend(k=ones(2, 4, 5), q=ones(2, 3, 4))
    assert str(raised.value) == (
        "attend: k has shape (2, 4, 5), expected (b, s, d): axis 2 is 5, but d is 4 in q\n"
        "  hint: axes 1 and 2 look swapped; if so, use .transpose(1, 2)"
    )


def test_the_function_keeps_its_name_and_signature_and_pickles():
    assert (attend.__name__, attend.__doc__) == ("attend", "Scores.")
    assert list(inspect.signature(attend).parameters) == ["q", "k"]
    assert pickle.loads(pickle.dumps(attend)) is attend
    assert copy.deepcopy(Head(2))(ones(1, 2)).shape == (1, 4)


@given(st.lists(st.tuples(*[st.integers(1, 2)] * 4, st.booleans()), min_size=8, max_size=30))
def test_what_passed_before_never_changes_a_verdict(calls):
    @rv.checked
    def function(x: shaped("n: float"), y: shaped("n+{k}-1"), k: int, out) -> shaped("n"):
        return out

    for x, y, k, out, floating in calls:
        arguments = (
            ones(x, dtype=torch.float32 if floating else torch.int64),
            ones(y),
            k,
            ones(out),
        )
        if floating and y == x + k - 1 and out == x:
            function(*arguments)
        else:
            with pytest.raises(rv.ShapeError):
                function(*arguments)


# An annotation, a value that fits it, and one that does not, beside a first argument with b = 2.
CASES = [
    (shaped("b", dtype=("int", torch.bool)), ones(2).bool(), ones(2), "expected int or bool"),
    (Annotated[np.ndarray, rv.Shape("b 3")], np.ones((2, 3)), np.ones((3, 3)), "b is 2 in a"),
    (Optional[shaped("b")], None, ones(3), "b is 2 in a"),  # noqa: UP045
    (Annotated[Tensor | None, rv.Shape("b")], None, ones(3), "b is 2 in a"),
    (shaped("b") | shaped("b b"), ones(2, 2), ones(2, 3), "fits no member"),
    (list[shaped("b n")], [ones(2, 3)] * 3, [ones(2, 3), ones(2, 4)], r"n is 3 in b\[0\]"),
    (Annotated[list[Tensor], rv.Shape("b")], [ones(2)], [ones(2), ones(3)], r"b\[1\] has"),
    (Sequence[shaped("b")], (ones(2),), (ones(2), ones(3)), r"b\[1\] has"),
    (tuple[shaped("b"), ...], (), (ones(2), ones(3)), r"b\[1\] has"),
    (tuple[int, shaped("b")], (1, ones(2)), (1, ones(3)), r"b\[1\] has"),
    (dict[str, list[shaped("b")]], {"u": [ones(2)]}, {"u": [], "v": [ones(3)]}, r"\['v'\]\[0\]"),
    (State, State(ones(2, 4), ones(2, 4)), State(ones(2, 4), ones(2, 5)), "d is 4 in b.hidden"),
    (Batch, {"ids": ones(2, 5).long()}, {"ids": ones(2, 5).long(), "mask": ones(2, 4)}, "t is 5"),
]


@pytest.mark.parametrize(("hint", "good", "bad", "says"), CASES)
def test_every_tensor_inside_an_annotation_is_checked(hint, good, bad, says):
    function = taking(shaped("b"), hint)
    for _ in range(2):
        function(ones(2), good)
        with pytest.raises(rv.ShapeError, match=says):
            function(ones(2), bad)


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (shaped("b"), nn.Parameter(ones(2)), np.ones(2)),
        (shaped("b") | None, None, 3),
        (float, 1, "1"),
        (Literal["sum", "mean"], "sum", "max"),
        (list[int], [1, 2], [1, "2"]),
        (list[Literal[1]], [1], [1, 2]),
        (dict[str, int], {"a": 1}, {1: 1}),
        (tuple[int, int], (1, 2), (1, 2, 3)),
        (Callable[[int], shaped("b")], lambda n: n, 3),
        (type[nn.Module], nn.Linear, int),
        (Batch, {"ids": ones(1, 1).long()}, {}),
    ],
)
def test_other_annotations_are_checked_as_typeguard_does(hint, good, bad):
    function = taking(hint)
    for _ in range(2):
        function(good)
        with pytest.raises(TypeCheckError, match="^taking.<locals>.function|^function: .*a"):
            function(bad)


def test_a_union_stays_open_until_another_value_settles_it():
    function = taking(shaped("n _") | shaped("_ n"), shaped("n"))
    function(ones(2, 3), ones(2))
    function(ones(2, 3), ones(3))
    with pytest.raises(rv.ShapeError):
        function(ones(2, 3), ones(4))


def test_a_failed_arm_binds_nothing():
    taking(tuple[shaped("n"), int] | tuple[shaped("m"), str], shaped("n"))((ones(2), ""), ones(3))


def test_a_long_list_of_open_unions_is_checked_to_its_end():
    function = taking(list[shaped("n _") | shaped("_ n")])
    with pytest.raises(rv.ShapeError, match=r"a\[200\]"):
        function([ones(2, 3)] * 200 + [ones(4, 4)])


def test_an_iterator_is_not_consumed():
    assert len(list(taking(Iterable[shaped("n")])(iter([ones(1)])))) == 1


def test_a_formula_waits_for_its_names():
    function = taking(shaped("h//2"), shaped("h"))
    function(ones(3), ones(7))
    with pytest.raises(rv.ShapeError, match=r"a has shape \(3,\).*h is 8 in b"):
        function(ones(3), ones(8))
    with pytest.raises(ValueError, match="does not determine h"):
        function(ones(3))


def test_every_kind_of_parameter_is_checked():
    @rv.checked
    def function(a: shaped("n"), /, *rest: shaped("n"), z: shaped("n") = None, **more: shaped("n")):
        pass

    two, three = ones(2), ones(3)
    function(two, two, z=two, a=two)
    for label, args, kwargs in [
        (r"rest\[1\]", (two, three), {}),
        ("z", (two,), {"z": three}),
        (r"more\['a'\]", (), {"a": three}),
    ]:
        with pytest.raises(rv.ShapeError, match=f": {label} has"):
            function(two, *args, **kwargs)
    with pytest.raises(TypeError, match="missing"):
        function()


def test_references_follow_attributes_arguments_and_defaults():
    head = Head(4)
    assert head(ones(1, 4)).shape == (1, 8)
    with pytest.raises(rv.ShapeError, match=r"Head.forward: the result .*\{n\} is 5 in this call"):
        head(ones(1, 4), n=5)
    head.features = 3
    with pytest.raises(rv.ShapeError, match=r"\{self.features\} is 3 in this call"):
        head(ones(1, 4))


def test_a_bad_reference_is_reported():
    with pytest.raises(ValueError, match="unknown argument 'size'"):
        taking(shaped("{size}"))
    with pytest.raises(AttributeError, match="int has no attribute 'width'"):
        taking(shaped("{b.width}"))(ones(1), 1)
    with pytest.raises(TypeError, match="must be an integer"):
        taking(shaped("{b}"))(ones(1), 1.0)


def test_names_bind_anew_in_each_call_and_thread():
    barrier, sizes = threading.Barrier(2), []

    @rv.checked
    def shrink(x: shaped("n")) -> shaped("n"):
        barrier.wait(5) if len(x) == 1 else shrink(x[1:])
        return x

    threads = [
        threading.Thread(target=lambda n=n: sizes.append(len(shrink(ones(n))))) for n in (2, 5)
    ]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert sorted(sizes) == [2, 5]


def test_a_dataclass_checks_its_fields():
    example = Example(ones(2, 3, 4, 4), ones(2))
    with pytest.raises(rv.ShapeError, match=r"^Example: label has .* b is 2 in image"):
        dataclasses.replace(example, label=ones(3))
    with pytest.raises(rv.ShapeError, match=r"\{channels\} is 1"):
        Example(ones(2, 3, 4, 4), ones(2), channels=1)


def test_checked_below_dataclass_is_refused():
    with pytest.raises(TypeError, match="above @dataclass"):

        @dataclasses.dataclass
        @rv.checked
        class Pair:
            x: shaped("n")


def test_a_class_has_each_method_checked():
    @rv.checked
    class Tools:
        def same(self, other: Self) -> Self:
            return other

        @staticmethod
        def static(x: shaped("2")):
            return x

        @classmethod
        def shared(cls, x: shaped("2")):
            return x

        @property
        def value(self) -> shaped("2"):
            return ones(3)

        async def later(self, x) -> shaped("2"):
            return x

    tools = Tools()
    assert tools.same(tools) is tools
    with pytest.raises(TypeCheckError):
        tools.same(3)
    for method in (tools.static, tools.shared, lambda x: asyncio.run(tools.later(x))):
        assert len(method(ones(2))) == 2
        with pytest.raises(rv.ShapeError):
            method(ones(3))
    with pytest.raises(rv.ShapeError):
        _ = tools.value


def test_listeners_hear_axis_names_even_for_calls_that_passed_before():
    q, heard = ones(2, 3, 4), []
    attend(q, q), rv.assert_shape(q, "x y 4")
    listeners.append(lambda _, names: heard.append("".join(name or "_" for name in names)))
    try:
        attend(q, q), rv.assert_shape(q, "x y 4")
    finally:
        listeners.pop()
    assert heard == ["btd", "bsd", "bts", "xy_"]


def test_assert_shape_gives_each_caller_its_own_sizes():
    for _ in range(3):
        assert rv.assert_shape(ones(2), "n: float").pop("n") == 2
    with pytest.raises(rv.ShapeError):
        rv.assert_shape(ones(2).long(), "n: float")


def test_checks_can_be_switched_off_and_on_again():
    function = taking(shaped("2"))
    with rv.checks(False):
        function(ones(3))
        with rv.checks(True), pytest.raises(rv.ShapeError):
            function(ones(3))
        function(ones(3))
    with pytest.raises(rv.ShapeError):
        function(ones(3))


def test_optimized_python_with_no_source_and_checks_off_in_the_environment():
    program = """
import sys, typing, torch, ranvier as rv
print("typeguard" in sys.modules)
@rv.checked
def f(x: "typing.Annotated[torch.Tensor, rv.Shape('2')]"): print("ran")
f(torch.ones(3))
with rv.checks(True): f(torch.ones(3))
"""
    result = subprocess.run(
        [sys.executable, "-O", "-c", program],
        env={**os.environ, "RANVIER_CHECKS": "0"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == ["False", "ran"]
    assert "ShapeError: f: x has shape (3,)" in result.stderr


def test_compiled_checks_leave_the_batch_free_and_add_no_work():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @rv.checked
    def function(
        xs: "list[shaped('b 4') | shaped('b')]",
        state: State,
        mask: shaped("b") | None,
        mode: Literal["a"],
        n: int,
    ) -> dict[str, shaped("{n} 8")]:
        return {"out": head(xs[0])}

    def outer(x):
        Example(x[:, :3, None, None], x[:, 0])
        return function([x, x[:, 0]], State(x, x), None, "a", x.shape[0])["out"]

    head = Head(4)
    compiled = torch.compile(outer, fullgraph=True, backend=backend)
    for batch in (3, 5, 9):
        x = ones(batch, 4)
        torch._dynamo.mark_dynamic(x, 0)
        assert compiled(x).shape == (batch, 8)
    assert len(graphs) == 1

    torch.compile(attend, fullgraph=True, dynamic=True, backend=backend)(
        ones(2, 3, 4), ones(2, 5, 4)
    )
    assert sum(node.op.startswith("call") for node in graphs[1].graph.nodes) == 2


def test_a_compiled_failure_keeps_its_message_and_obeys_the_switch():
    compiled = torch.compile(
        taking(shaped("n"), shaped("n") | None), fullgraph=True, backend="eager"
    )
    with rv.checks(False):
        compiled(ones(2), ones(3))
    with pytest.raises(Exception, match="axis 0 is 3, but n is 2 in a"):
        compiled(ones(2), ones(3))


def test_export_keeps_a_dynamic_batch():
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Head(4), (ones(3, 4),), dynamic_shapes=shapes)
    assert program.module()(ones(7, 4)).shape == (7, 8)


def test_a_shape_refuses_two_dtypes_and_compares_by_value():
    assert rv.Shape("a, 3: float") == rv.Shape("a 3", dtype="float") != rv.Shape("a 3")
    assert pickle.loads(pickle.dumps(rv.Shape("a 3"))) == rv.Shape("a 3")
    with pytest.raises(ValueError, match="has a dtype already"):
        rv.Shape("a: int", dtype="float")


def test_symbols_are_checked_and_leave_requirements_for_the_model():
    assert attend(rv.Input("batch seq 8"), rv.Input("batch 5 8")).shape[2] == 5
    with pytest.raises(rv.ShapeError, match="axis 0 is other, but b is batch in q"):
        attend(rv.Input("batch seq 8"), rv.Input("other seq 8"))

    @rv.checked
    def negate(xs: list[shaped("2*half")], n: int, like: Tensor) -> shaped("{n}"):
        return -xs[0]

    x = rv.Input("length")
    model = rv.Model(x, negate([x], x.shape[0], x))
    assert model(ones(4)).sum() == -4
    with pytest.raises(rv.ShapeError, match="(?s)negate.*multiple of 2|multiple of 2.*negate"):
        model(ones(3))


def test_a_checked_module_can_be_wrapped():
    assert str(rv.Sequential("batch 4", Head(4))(rv.Input("n 4")).shape) == "(n, 8)"
    with pytest.raises(rv.ShapeError, match=r"\{self.features\} is 4"):
        rv.Sequential("batch 5", Head(4))


def test_a_run_that_broadcasts_is_held_to_every_value_of_the_call():
    loose, exact = shaped("*#lead"), shaped("*lead")
    taking(loose, loose, loose)(ones(1, 5), ones(4, 1), ones(5))
    for hints, shapes in [
        ((loose, loose, loose), [(1, 5), (4, 1), (3, 1)]),
        ((loose, exact, loose), [(1, 5), (1, 5), (4, 1)]),
        ((loose, loose, exact), [(1, 5), (4, 1), (1, 5)]),
    ]:
        with pytest.raises(rv.ShapeError, match="does not broadcast"):
            taking(*hints)(*map(ones, shapes))
