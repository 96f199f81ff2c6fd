import math
import operator
import pickle

import pytest
from hypothesis import given, settings, strategies as st

from ranvier.shapes import Dim, agree, at_least, divisible
from ranvier.shapes.dims import evaluate
from ranvier.shapes.patterns import compute, parse
from ranvier.shapes.requirements import collecting

h, w = Dim.named("h"), Dim.named("w")

formulas = st.recursive(
    st.sampled_from(["h", "w"]) | st.integers(-5, 9),
    lambda inner: (
        st.tuples(st.sampled_from([operator.add, operator.sub, operator.mul]), inner, inner)
        | st.tuples(
            st.sampled_from([operator.floordiv, operator.mod]),
            inner,
            st.sampled_from([-2, 1, 2, 3, 4, 6, "h", "w"]),
        )
    ),
    max_leaves=8,
)
sizes = st.fixed_dictionaries({"h": st.integers(1, 500), "w": st.integers(1, 500)})


def value(formula, names):
    if isinstance(formula, tuple):
        return formula[0](value(formula[1], names), value(formula[2], names))
    return names.get(formula, formula)


@settings(max_examples=400)
@given(formulas, sizes)
def test_the_normal_form_and_its_text_keep_the_value_that_python_gives(formula, sizes):
    size = value(formula, {"h": h, "w": w})
    assert evaluate(size, sizes) == value(formula, sizes)
    assert eval(str(size), dict(sizes)) == value(formula, sizes)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((h - 1) // 2 + 1, (h + 1) // 2),
        (h // 2 // 2, h // 4),
        (((h + 1) // 2 + 1) // 2, (h + 3) // 4),
        ((4 * h + 2) // 8, h // 2),
        (h + w - h, w),
        (h - h, 0),
        (6 * h * w // (3 * w), 2 * h),
        ((h - 2) * (w - 2) * 8 // (h - 2), 8 * w - 16),
        (2 * h % 2, 0),
        (h**2, h * h),
    ],
)
def test_equal_formulas_compare_equal(left, right):
    assert left == right
    assert hash(left) == hash(right)


@pytest.mark.parametrize("text", ["h", "2*(h//2)", "(h+1)//2", "h//2-1", "h+w", "5-h", "3*h*w"])
def test_a_formula_prints_as_it_is_written_in_a_pattern(text):
    size = compute(parse(f"{text} 1").axes[0].size or text, {"h": h, "w": w})
    assert str(size) == text
    assert pickle.loads(pickle.dumps(size)) == size


@pytest.mark.parametrize("use", [bool, int, range, float, lambda d: d > 1, math.sqrt])
def test_a_named_size_is_not_a_number(use):
    with pytest.raises(TypeError, match="h is not known until the model runs"):
        use(h)


@pytest.mark.parametrize(
    ("question", "left", "right", "answer"),
    [
        (agree, h, h, "always"),
        (agree, h, w, "never"),
        (agree, h, 64, "never"),
        (agree, h, h + 1, "never"),
        (agree, h, 2 * h, "never"),
        (agree, h // 2, 14, "never"),
        (agree, 2 * (h // 2) + 2, h, "never"),
        (agree, 2 * (h // 2), h, "sometimes"),
        (agree, 2 * (h // 2) + 1, h, "sometimes"),
        (agree, (h + 1) // 2, h // 2, "sometimes"),
        (agree, 8 * (3 * (h // 2) // 4) + 2, 3 * h, "sometimes"),
        (agree, 128 * (h // 128) * (w // 128), h * (w // 128), "sometimes"),
        (agree, h // 128 + w // 128, h // 128, "never"),
        (at_least, h + 3, 3, "always"),
        (at_least, h, 3, "sometimes"),
        (at_least, 512, h, "sometimes"),
        (at_least, h, h + 1, "never"),
        (divisible, 4 * h, 2, "always"),
        (divisible, h, 8, "sometimes"),
        (divisible, h, w, "sometimes"),
        (divisible, 2 * h + 1, 2, "never"),
    ],
)
def test_a_question_is_settled_at_once_or_becomes_a_requirement(question, left, right, answer):
    with collecting() as found:
        possible = question(left, right)
    assert ("sometimes" if found else "always" if possible else "never") == answer
