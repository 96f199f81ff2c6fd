"""Einops on symbols, against einops on tensors."""

import math
import random
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L
from ranvier.shapes.dims import evaluate

einops = pytest.importorskip("einops")
pytestmark = pytest.mark.interop


def grouped(words, generator):
    axes, words = [], list(words)
    while words:
        count = generator.choice([0, 1, 1, 1, 2, 2, 3])
        axes.append(words[:count])
        del words[:count]
    return axes


def written(axes):
    return " ".join(axis[0] if len(axis) == 1 else f"({' '.join(axis)})" for axis in axes)


def random_call(generator):
    """A call, the pattern of its input, and a function that draws a shape which may not fit."""
    kind = generator.choice(["rearrange", "repeat", "sum", "mean", "max", "prod"])
    names = list("abcde"[: generator.randint(1, 5)])
    left = grouped(names, generator)
    sizes = {name: generator.randint(1, 3) for axis in left for name in axis[1:]}
    kept = [name for name in names if kind in ("rearrange", "repeat") or generator.random() < 0.6]
    if kind == "repeat":
        kept, sizes["r"] = [*kept, "r", "2"], 3
    factors = [math.prod(sizes.get(name, 1) for name in axis) for axis in left]
    for axis in left:
        generator.shuffle(axis)
        axis[:] = [str(sizes.pop(n)) if n in sizes and n not in kept else n for n in axis]
    declared = [
        generator.choice([f"n{i}", f"n{i}", 2 * factor]) if axis else 1
        for i, (axis, factor) in enumerate(zip(left, factors, strict=True))
    ]
    if generator.random() < 0.3:
        left, kept, declared = [["..."], *left], [*kept, "..."], ["lead", 2, *declared]
        factors = [1, 1, *factors]
    generator.shuffle(kept)
    pattern = f"{written(left)} -> {written(grouped(kept, generator))}"

    def call(x):
        if kind in ("rearrange", "repeat"):
            return getattr(einops, kind)(x, pattern, **sizes)
        return einops.reduce(x, pattern, kind, **sizes)

    def draw():
        return [
            f * generator.randint(1, 3) + (generator.random() < 0.1) if isinstance(n, str) else n
            for n, f in zip(declared, factors, strict=True)
        ]

    return call, declared, draw


def test_random_patterns_give_and_refuse_what_einops_does():
    generator, refused = random.Random(0), 0
    for _ in range(200):
        call, declared, draw = random_call(generator)
        x = rv.Input(tuple(declared))
        y = call(x)
        model = rv.Model(x, y)
        for data in (torch.randn(draw()) for _ in range(3)):
            try:
                expected = call(data)
            except einops.EinopsError:
                refused += 1
                with pytest.raises(rv.ShapeError, match="to be a multiple of"):
                    model(data)
                continue
            assert_close(model(data), expected)
            sizes = dict(zip(declared, data.shape, strict=True))
            assert [evaluate(size, sizes) for size in y.shape] == list(expected.shape)
    assert refused > 10


def packed(x):
    both, shapes = einops.pack([x.mean((1, 2)), x], "b * c")
    return both, *einops.unpack(both * 2, shapes, "b * c")


def flattened_and_back(x):
    rows = einops.rearrange(x, "b h w c -> b (h w) c").cumsum(1)
    return einops.rearrange(rows, "b (h w) c -> b c h w", **einops.parse_shape(x, "_ h _ _"))


@pytest.mark.parametrize(
    "call",
    [
        packed,
        flattened_and_back,
        lambda x: einops.einsum(x, x, "batch i j c, batch k j c -> batch i k"),
        lambda x: einops.einsum(torch.ones(4), x, "c, ... c -> ..."),
        lambda x: einops.rearrange([x, -x], "two b h w c -> b h w (c two)"),
        lambda x: einops.repeat(torch.arange(4.0), "c -> b c", b=x.shape[0]),
        lambda x: einops.repeat(x, "b h w c -> b h w c again", again=x.shape[2]),
        lambda x: einops.reduce(x, "b h w (c 2) -> b c", torch.logsumexp),
        lambda x: einops.reduce(x > 0, "b h w c -> w b", "any"),
    ],
)
def test_the_other_functions_and_named_lengths(call):
    x = rv.Input("b h w 4")
    model = rv.Model(x, call(x))
    for data in (torch.randn(2, 3, 5, 4), torch.randn(1, 1, 2, 4)):
        assert_close(model(data), call(data))


@pytest.mark.parametrize(
    ("pattern", "sizes", "says"),
    [
        ("b t (h d) -> b h t d", {"h": 4}, r"is 6, which cannot be \(h=4 d\)[\s\S]*Dense\(6\)"),
        ("b t -> t b", {}, r"does not fit the 3 axes of \(b, t, 6\)"),
        ("b t d -> b d t", {"t": 5}, r"is t, which cannot be \(t=5\)"),
        ("b () d -> b d", {}, r"is t, which cannot be \(1\)"),
    ],
)
def test_a_mistake_is_a_shape_error_that_names_the_users_lines(pattern, sizes, says):
    def call(x):
        return einops.rearrange(x, pattern, **sizes)

    x = L.Dense(6)(rv.Input("b t 2"))
    with pytest.raises(rv.ShapeError, match=says):
        call(x)
    with pytest.raises(rv.ShapeError, match="at test_einops_backend.py"):
        L.Lambda(call)(x)


@pytest.mark.parametrize("pattern", ["b (t -> b t", "b t -> b", "b (t u) -> b t u"])
def test_a_bad_pattern_gets_einops_own_error(pattern):
    with pytest.raises(einops.EinopsError):
        einops.rearrange(rv.Input("b t"), pattern)


def test_a_requirement_belongs_only_to_the_models_that_use_the_result():
    x = rv.Input("b t")
    pairs = einops.rearrange(x, "b (t two) -> b t two", two=2)
    assert rv.Model(x, x + 1)(torch.ones(1, 3)).shape == (1, 3)
    with pytest.raises(rv.ShapeError, match=r"test_einops_backend.py:\d+ needs t to be a multiple"):
        rv.Model(x, pairs)(torch.ones(1, 3))


def test_einops_may_be_imported_last_and_a_saved_model_needs_none(tmp_path):
    saving = """
import sys, ranvier as rv
x = rv.layers.Dense(6)(start := rv.Input("b t 2"))
assert "einops" not in sys.modules
import einops
rv.save(rv.Model(start, einops.reduce(x, "b (t 2) (h d) -> b h t", "max", h=3)), sys.argv[1])
"""
    loading = """
import sys, torch
sys.modules["einops"] = None
import ranvier as rv
assert rv.load(sys.argv[1])(torch.ones(1, 4, 2)).shape == (1, 3, 2)
"""
    for program in (saving, loading):
        subprocess.run([sys.executable, "-c", program, tmp_path / "model.safetensors"], check=True)
