import contextlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import ranvier as rv
from ranvier.shapes.patterns import parse


@pytest.mark.parametrize(
    ("pattern", "shape", "sizes"),
    [
        ("b 3", (2, 3), {"b": 2}),
        ("b, 3", (2, 3), {"b": 2}),
        ("(B, T)", (2, 3), {"B": 2, "T": 3}),
        ("[B,T]", (2, 3), {"B": 2, "T": 3}),
        ("(n,)", (6,), {"n": 6}),
        (("b", np.int64(3)), (2, 3), {"b": 2}),
        (torch.Size([2, 3]), (2, 3), {}),
        ("channels=3 2*channels", (3, 6), {"channels": 3}),
        ("_ _", (2, 3), {}),
        ((None, -1, "_"), (2, 3, 4), {}),
        ("... d", (4,), {"d": 4}),
        ((..., "d"), (2, 3, 4), {"d": 4}),
        ("b *lead d", (1, 2, 3, 4), {"b": 1, "lead": (2, 3), "d": 4}),
        ("h//2 h", (3, 7), {"h": 7}),
        ("(h+1)//2 (h)", (4, 7), {"h": 7}),
        ("n + 1 n * 2", (4, 6), {"n": 3}),
        ("2*d", (6,), {"d": 3}),
        ("past+seq seq", (7, 2), {"past": 5, "seq": 2}),
        ("#n n #n", (1, 5, 5), {"n": 5}),
        ("", (), {}),
        ("()", (), {}),
        ((), (), {}),
        ("größe 0", (2, 0), {"größe": 2}),
    ],
)
def test_a_pattern_binds_its_names(pattern, shape, sizes):
    assert rv.assert_shape(shape, pattern) == sizes


@pytest.mark.parametrize(
    ("pattern", "shape", "says"),
    [
        ("b 3", (2, 4), "axis 1 is 4, not 3"),
        ("n n", (2, 4), "axis 1 is 4, but n is 2"),
        ("b 3", (3,), "its rank is 1, not 2"),
        ("b ... d", (3,), "its rank is 1, not 2 or more"),
        ("", (1,), "its rank is 1, not 0"),
        ("c=3", (4,), "axis 0 is 4, not 3"),
        ("2*d", (5,), "which 2\\*d cannot be"),
        ("n+3", (2,), "which n\\+3 cannot be"),
        ("h h//2", (8, 3), "h//2 is 4 \\(h is 8"),
        ("n #n", (4, 2), "n is 4.* \\(or 1\\)"),
    ],
)
def test_a_mismatch_names_the_axis(pattern, shape, says):
    with pytest.raises(rv.ShapeError, match=says):
        rv.assert_shape(shape, pattern)


@pytest.mark.parametrize(
    ("pattern", "bad_part", "says"),
    [
        ("batch -1", "-", "_ stands for any size"),
        ("batch h/2", "/", "division is written //"),
        ("batch 3x", "3x", "expected a name or a size"),
        ("... b *rest", "*", "only one run"),
        ("b h//0", "0", "division by zero"),
        ("b: flaot", "flaot", "did you mean 'float'"),
        ("b {n}", "{n}", "is an f missing"),
        ("b,,c", ",", "expected a name or a size"),
        ("b 2.5", ".", "unexpected text"),
        ("__import__('os')", "(", "unexpected text"),
        ("b (h+1", "", "expected \\)"),
        ("[b h", "", "expected \\]"),
    ],
)
def test_a_malformed_pattern_gets_a_pointer_at_the_bad_part(pattern, bad_part, says):
    with pytest.raises(ValueError, match=says) as raised:
        parse(pattern)
    _, text, pointer = str(raised.value).splitlines()
    assert text[pointer.index("^") : len(pointer)] == bad_part


@pytest.mark.parametrize("pattern", [("b c",), (2.0,), (True,), (-2,), (..., "*a"), 3, None])
def test_a_malformed_tuple_is_refused(pattern):
    with pytest.raises((TypeError, ValueError), match="pattern"):
        parse(pattern)


@pytest.mark.parametrize(("pattern", "says"), [("a " * 300, "500"), ("(" * 99 + "a", "20 deep")])
def test_an_oversized_pattern_is_refused(pattern, says):
    with pytest.raises(ValueError, match=says):
        parse(pattern)


def test_a_formula_that_does_not_determine_its_names_is_refused():
    with pytest.raises(ValueError, match="h//2 does not determine h"):
        rv.assert_shape((4,), "h//2")


@settings(max_examples=300)
@given(st.text("ab1 ,*+-/#=()[]._:", max_size=10))
def test_any_text_parses_to_something_stable_or_raises_a_value_error(text):
    parsed = None
    with contextlib.suppress(ValueError):
        parsed = parse(text)
    assert parsed is None or parse(str(parsed)).axes == parsed.axes


def test_a_bare_ellipsis_is_a_pattern():
    assert [rv.assert_shape(shape, ...) for shape in [(), (2, 3)]] == [{}, {}]
    assert rv.assert_shapes(x=((2, 3), ...), y=((4,), "n")) == {"n": 4}
    assert rv.Shape(...) == rv.Shape("...")


def test_a_dtype_in_an_item_of_a_tuple_is_not_ignored():
    with pytest.raises(ValueError, match="each item of a tuple is one axis"):
        rv.assert_shape(torch.ones(2, 3), ("n", "3: int"))


@pytest.mark.parametrize("shape", ["nodes 16", ("nodes", 16)])
def test_a_spec_refuses_text(shape):
    with pytest.raises(TypeError, match="takes sizes"):
        rv.Spec(shape, torch.float32)


def joint_shape(*shapes):
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


@settings(max_examples=100)
@given(*[st.lists(st.integers(0, 2), max_size=3).map(tuple)] * 2)
def test_a_marked_run_broadcasts_as_in_numpy(left, right):
    def bound(first, second):
        try:
            return rv.assert_shapes(a=((*left, 7), first), b=((*right, 7), second))["lead"]
        except rv.ShapeError:
            return None

    joint = joint_shape(left, right)
    assert bound("*#lead 7", "#*lead 7") == joint
    assert bound("*lead 7", "*#lead 7") == (left if joint == left else None)
    assert bound("*#lead 7", "*lead 7") == (right if joint == right else None)
