# ruff: noqa: F722
import dataclasses
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import ValuesView
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn, ones
from typeguard import TypeCheckError, typechecked

import ranvier as rv
from ranvier.shapes.axis_names import listeners
from tests.shapes.annotations.test_checked import shaped, taking

pytestmark = pytest.mark.interop
jt = pytest.importorskip("jaxtyping")
Float, Int, Shaped = jt.Float, jt.Int, jt.Shaped


def floats(axes):
    return Float[Tensor, axes]


def passes(function, *args):
    try:
        function(*args)
    except (rv.ShapeError, TypeCheckError, jt.TypeCheckError):
        return False
    return True


# Each axis, and its size when n is 2, m is 3, the argument k is 2 and the argument ks is [3, 1].
AXES = {
    "n": 2, "m": 3, "#n": 2, "#m": 1, "b": 4, "2": 2, "#3": 1, "0": 0, "_": 4, "_n": 3,
    "rows=2": 2, "n=3": 3, "rows=m": 3, "#rows=n": 1, "rows=#m": 3, "rows=_": 1,
    "n+1": 3, "m-n": 1, "2*n": 4, "#n*m": 6, "(n+m)//2": 2, "m%n": 1, "n**2": 4, "n/2": 1,
    "min(n,m)": 2, "-n+m": 1, "int(1.5*n)": 3, "m-n-1": 0, "m//n*n": 2, "n*n": 4,
    "{k}": 2, "#{k}": 1, "{k}+n": 4, "{ks[0]}": 3, "{len(ks)}*{k}": 4, "{k+1}*n": 6,
    "max({k},m)": 3, "{k/4}*n": 1,
}  # fmt: skip
RUNS = {"...": (5,), "*_": (), "*b": (2, 3), "*#b": (1, 3), "#*b": (3,), "*c": (), "*n": (3,)}


def random_annotation(draw):
    """An annotation, and a function that makes a value, which usually fits it."""
    axes = [(axis, (AXES[axis],)) for axis in draw.sample(list(AXES), draw.randint(0, 3))]
    if draw.random() < 0.6:
        axes.insert(draw.randint(0, len(axes)), draw.choice(list(RUNS.items())))
    texts, array = [text for text, _ in axes], draw.choice([Tensor, np.ndarray])
    kind, cut = draw.choice([Float, jt.Real, Shaped, jt.Float32]), draw.randint(0, len(axes))
    hint = kind[draw.choice([array, Any, Tensor | np.ndarray]), " ".join(texts[cut:])]
    hint = kind[hint, " ".join(texts[:cut])]  # the same kind, since beartype caches hints by repr

    def make():
        shape = [size for _, sizes in axes for size in sizes]
        if draw.random() < 0.3:
            at = draw.randint(0, len(shape))
            shape[at : at + draw.choice([0, 1, 1, 1])] = [draw.randint(1, 4)]
        value = ones(shape, dtype=torch.int32 if draw.random() < 0.05 else torch.float32)
        return value if (array is Tensor) != (draw.random() < 0.03) else value.numpy()

    return draw.choice(
        [
            (hint, make),
            (hint | None, lambda: None if draw.random() < 0.3 else make()),
            (list[hint], lambda: [make()]),
            (tuple[hint, int, hint], lambda: (make(), 1, make())),
            (dict[str, hint], lambda: {"key": make()}),
        ]
    )


def test_verdicts_are_those_of_jaxtyping_with_beartype():
    from beartype import beartype

    draw, verdicts = random.Random(0), Counter()
    for _ in range(70):

        def function(first, x, y, k, ks, result):
            return result

        hints, makers = zip(*[random_annotation(draw) for _ in range(3)], strict=True)
        function.__annotations__ = dict(zip(["x", "y", "return"], hints, strict=True))
        function.__annotations__["first"] = floats("n m")
        ours, theirs = rv.checked(function), jt.jaxtyped(typechecker=beartype)(function)
        for _ in range(10):
            x, y, result = (make() for make in makers)
            first = ones(draw.choice([2, 2, 2, 3]), 3)
            args = first, x, y, draw.choice([2, 2, 2, 1]), [3, 1], result
            verdict = passes(theirs, *args)
            assert passes(ours, *args) == verdict, f"{function.__annotations__} on {args}"
            verdicts[verdict] += 1
    assert min(verdicts[True], verdicts[False]) > 140


def test_every_dtype_is_judged_as_jaxtyping_does():
    class Custom(jt.AbstractDtype):
        dtypes = ("bool", re.compile(r"u?int(8|16)"))

    record = np.dtype([("a", "u1"), ("b", "f4")])
    kinds = [
        k for k in vars(jt).values() if isinstance(k, type) and issubclass(k, jt.AbstractDtype)
    ]
    kinds = [*set(kinds) - {jt.AbstractDtype}, Custom, jt.make_numpy_struct_dtype(record, "Record")]
    names = "bool uint8 uint16 int8 int32 int64 float16 float32 float64 complex64"
    values = [np.zeros(1, name) for name in (*names.split(), ">f4", "U2", record)]
    for name in (*names.split(), "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"):
        values.append(torch.empty(1, dtype=getattr(torch, name)))
    assert len(kinds) > 20
    for hint in [kind[Any, "n"] for kind in kinds] + [jt.Real[jt.Inexact[Any, ""], "n"]]:
        function = taking(hint)
        assert [passes(function, v) for v in values] == [isinstance(v, hint) for v in values], hint


def test_errors_name_the_axis_or_the_dtype():
    with pytest.raises(rv.ShapeError) as raised:
        taking(floats("b t d"), floats("b _s d"))(ones(2, 3, 4), ones(2, 4, 5))
    assert str(raised.value) == (
        "function: b has shape (2, 4, 5), expected (b, _s, d): axis 2 is 5, but d is 4 in a\n"
        "  hint: axes 1 and 2 look swapped; if so, use .transpose(1, 2)"
    )
    with pytest.raises(rv.ShapeError, match=r"dtype float32, expected Int\n.*to\(torch.int64\)"):
        taking(Int[Tensor, "n"])(ones(2))


@pytest.mark.parametrize("order", [1, -1])
def test_names_are_shared_with_shape(order):
    function = taking(*[floats("*lead n"), shaped("*lead n+1")][::order])
    assert passes(function, *[ones(4, 2), ones(4, 3)][::order])
    assert not passes(function, *[ones(4, 2), ones(4, 2)][::order])
    assert not passes(function, *[ones(4, 2), ones(5, 3)][::order])


def test_a_formula_may_come_first_and_must_be_determined():
    function = taking(floats("n**2"), floats("n") | None)
    assert passes(function, ones(9), ones(3)) and not passes(function, ones(9), ones(2))
    with pytest.raises(ValueError, match=r"n\*\*2 does not determine n"):
        function(ones(9), None)
    assert passes(taking(floats("2*n")), ones(4)) and not passes(taking(floats("2*n")), ones(3))


def test_string_annotations_and_every_item_are_checked():
    class State(NamedTuple):
        hidden: "Float[Tensor, 'b d']"

    @rv.checked
    def function(xs: "list[Float[Tensor, 'b d']]", state: "State | None" = None): ...

    function([ones(2, 3)] * 50, State(ones(2, 3)))
    with pytest.raises(rv.ShapeError, match=r"xs\[50\] has"):
        function([ones(2, 3)] * 50 + [ones(2, 4)])
    with pytest.raises(rv.ShapeError, match=r"state.hidden has .* b is 2 in xs\[0\]"):
        function([ones(2, 3)], State(ones(1, 3)))


def test_the_braces_of_a_result_are_read_after_the_call():
    class Cache:
        length = 0

        @rv.checked
        def grow(self, past: floats("{self.length}"), by=1) -> floats("{self.length}"):
            self.length += by
            return ones(len(past) + 1)

    assert len(Cache().grow(ones(0))) == 1
    with pytest.raises(rv.ShapeError, match="the result .* axis 0 is 1, not 2"):
        Cache().grow(ones(0), by=2)


def test_braces_matter_only_when_there_is_an_array_to_check():
    function = taking(floats("{b.width}") | None)
    function(None, None)
    function(ones(2), SimpleNamespace(width=torch.tensor(2)))
    with pytest.raises(TypeError, match=r"cannot evaluate \{b.width\}: AttributeError"):
        function(ones(2), None)
    with pytest.raises(TypeError, match="must be a number"):
        function(ones(2), SimpleNamespace(width="n"))


def test_each_instance_of_a_dataclass_has_its_own_names():
    @dataclasses.dataclass
    class Batch:
        x: floats("b {width}")
        y: floats("b")
        width: int = 3

    function, good = taking(Batch, Batch, floats("b")), Batch(ones(2, 3), ones(2))
    function(good, Batch(ones(4, 5), ones(4), 5), ones(7))
    assert not passes(function, good, Batch(ones(4, 5), ones(4)))
    assert not passes(function, good, Batch(ones(2, 3), ones(4)))
    assert not passes(rv.checked(Batch), ones(2, 3), ones(4))


def test_each_leaf_of_a_pytree_is_checked():
    function = taking(jt.PyTree[floats("n")], jt.PyTree[tuple[floats("n"), int]])
    function({"u": [ones(2), None], "v": ones(2)}, [(ones(2), 1)])
    assert not passes(function, ones(2), [(ones(3), 1)])
    with pytest.raises(rv.ShapeError, match=r"a\['v'\] has .* n is 2 in a\['u'\]\[0\]"):
        function({"u": [ones(2), None], "v": ones(3)}, [(ones(2), 1)])
    with pytest.raises(ValueError, match="cannot enforce PyTree.*named structure"):
        taking(jt.PyTree[floats("n"), "T"])


@pytest.mark.parametrize(
    ("hint", "says"),
    [
        (floats("?n"), "each leaf of a PyTree"),
        (floats("-1 d"), "cannot be negative"),
        (floats("n+"), "not a name, a size or a Python expression"),
        (floats("dim{a}"), "not a name"),
        (floats("{a:d}"), "not a name"),
        (floats("{size}+1"), "unknown argument 'size'"),
        (ValuesView[floats("n")], "cannot enforce"),
        (tuple[int, *tuple[floats("n"), ...]], "no unpacked part"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_once(hint, says):
    with pytest.raises(ValueError, match=says):
        taking(hint)


def test_listeners_hear_the_names():
    heard = []
    listeners.append(lambda _, names: heard.append(names))
    try:
        taking(floats("batch ... rows=3 _x"))(ones(2, 1, 3, 4))
    finally:
        listeners.pop()
    assert heard == [["batch", None, "rows", None]]


class Tile(nn.Module):
    sizes = (4, 2)

    @rv.checked
    def forward(self, x: floats("*b {self.sizes[0]}"), like: floats("n") | None = None) -> floats(
        "*b max({self.sizes[0]},1)*{len(self.sizes)}"
    ):
        return torch.cat([x, x], -1)


def test_they_compile_and_leave_the_batch_free():
    graphs = []
    compiled = torch.compile(Tile(), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for batch in (3, 5):
        x = ones(batch, 4)
        torch._dynamo.mark_dynamic(x, 0)
        assert compiled(x, ones(7)).shape == (batch, 8)
    assert len(graphs) == 1
    same = torch.compile(
        taking(floats("{b.shape[0]}")), fullgraph=True, backend="eager", dynamic=True
    )
    assert len(same(ones(3), ones(3, 2))) == 3
    with pytest.raises(Exception, match="axis 1 is 5, not 4"):
        compiled(ones(3, 5))
    with pytest.raises(Exception, match="dtype int64, expected Float"):
        compiled(ones(3, 4).long())


def test_they_check_symbols():
    assert str(rv.Sequential("batch 4", Tile())(rv.Input("n 4")).shape) == "(n, 8)"
    with pytest.raises(rv.ShapeError, match="axis 0 is other, but n is batch in a"):
        taking(floats("n"), floats("n"))(rv.Input("batch"), rv.Input("other"))


def test_under_typechecked_they_are_left_to_jaxtyping():
    @dataclasses.dataclass
    class Box:
        x: floats("2")

    @typechecked
    def function(box: Box, x: shaped("n")): ...

    function(Box(ones(3)), ones(1))
    with pytest.raises(rv.ShapeError):
        function(Box(ones(3)), ones(1, 1))


def test_jaxtyping_is_not_imported():
    program = """
import sys, typing, torch, ranvier as rv
@rv.checked
def f(x: typing.Annotated[torch.Tensor, rv.Shape("n")], y: int): ...
f(torch.ones(1), 1)
sys.exit("jaxtyping" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
