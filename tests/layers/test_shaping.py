"""The layers that rearrange, pad and resize, beyond the contract."""

import numpy as np
import pytest
import torch
from torch.nn import functional as T
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L


@pytest.mark.parametrize(
    ("pattern", "sizes", "expected"),
    [
        ("b c h w -> b h w c", {"c": 3}, lambda x: x.permute(0, 2, 3, 1)),
        ("b ... -> b (...)", {}, lambda x: x.flatten(1)),
        ("... h w -> ... (w h) 1", {}, lambda x: x.mT.flatten(2)[..., None]),
        ("b c h w ... -> (c b) ... h w", {}, lambda x: torch.cat(x.unbind(1))),
        (
            "b c (h p) (w q) -> b (h w) (c p q)",
            {"p": 2, "q": 3},
            lambda x: T.unfold(x, (2, 3), stride=(2, 3)).mT,
        ),
    ],
)
def test_rearrange_moves_values_as_its_pattern_says(pattern, sizes, expected):
    x = torch.randn(2, 3, 4, 6)
    assert_close(F.rearrange(x, pattern, **sizes), expected(x))
    assert F.rearrange(rv.Input(x.shape), pattern, **sizes).shape == expected(x).shape


@pytest.mark.parametrize(
    ("pattern", "sizes", "message"),
    [
        ("b t d", {}, "expected a pattern such as"),
        ("b t d -> b t", {}, "d must come once on each side"),
        ("b t t -> b t", {}, "t must come once on each side"),
        ("b (t d -> b t d", {}, r"'\(' in .* is not a name"),
        ("b (t 2) -> b t 2", {}, "'2' in .* is not a name"),
        ("b (h d) -> b h d", {}, "pass them as in d=2"),
        ("b (heads d) -> b heads d", {"head": 2}, "did you mean 'heads'"),
        ("b (...) -> b ...", {}, "cannot be in a group on the left"),
    ],
)
def test_a_bad_pattern_is_refused_when_the_layer_is_made(pattern, sizes, message):
    with pytest.raises(ValueError, match=message):
        L.Rearrange(pattern, **sizes)


def test_rearrange_checks_its_names_against_the_inputs():
    x = rv.Input("batch seq 8")
    with pytest.raises(
        rv.ShapeError, match=r"puts seq on axis 0, but \(batch, seq, 8\) has it on axis 1"
    ):
        L.Rearrange("seq batch d -> batch seq d")(x)
    with pytest.raises(rv.ShapeError, match="puts w on axis 2"):
        L.Rearrange("b c w h -> b (w h) c")(L.MaxPool(2)(rv.Input("b 3 h w")))
    assert str(L.Rearrange("n seq d -> n d seq")(x).shape) == "(batch, 8, seq)"


def test_patches_become_a_requirement_of_the_model():
    model = rv.Sequential("b 3 h w", L.Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4))
    assert model(torch.ones(1, 3, 8, 12)).shape == (1, 6, 48)
    with pytest.raises(rv.ShapeError, match="for w are 8 and 12"):
        model(torch.ones(1, 3, 8, 10))


def test_functions_take_the_named_sizes_of_another_symbol():
    image = rv.Input("b 3 h w")
    h, w = image.shape[2:]
    tokens = F.rearrange(image, "b c h w -> b (h w) c")
    outputs = (
        F.rearrange(tokens, "b (h w) c -> b c h w", h=h, w=w),
        F.resize(L.MaxPool(2)(image), (h, w)),
    )
    x = torch.randn(2, 3, 5, 7)
    assert_close(rv.Model(image, outputs)(x), (x, T.interpolate(T.max_pool2d(x, 2), (5, 7))))
    with pytest.raises(TypeError, match="call F.resize"):
        L.Resize((h, w))


@pytest.mark.parametrize(
    ("mode", "theirs"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_pad_agrees_with_numpy(mode, theirs):
    x = torch.randn(1, 2, 3, 4)
    expected = np.pad(x.numpy(), [(0, 0), (0, 0), (2, 1), (0, 3)], theirs)
    assert_close(L.Pad([(2, 1), (0, 3)], mode=mode)(x), torch.tensor(expected))


@pytest.mark.parametrize(("scale", "up", "down"), [(1 / 3, 1, 3), (0.29, 29, 100), (2.0, 2, 1)])
def test_a_scale_is_the_fraction_that_was_meant(scale, up, down):
    model = rv.Sequential("b 1 t", L.Resize(scale=scale))
    for size in (49, 99, 100):
        assert model(torch.ones(1, 1, size)).shape[-1] == size * up // down
        assert model(rv.Input(("b", 1, size))).shape[-1] == size * up // down


@pytest.mark.parametrize(
    ("make", "pattern", "message"),
    [
        (lambda: L.Permute((2, 1)), "b t 3", "include the batch"),
        (lambda: L.Permute((0, 1, 1)), "b t 3", "twice"),
        (lambda: L.Squeeze(0), "b 1", "axis 0 of .* is b, not 1"),
        (lambda: L.Split(2, 1), "b 5", "list the size of each part"),
        (lambda: L.Stack(0), "b 5", "pass them together"),
        (lambda: L.Rearrange("b (h d) -> b h d", h=4), "b 6", r"6, which cannot be \(h=4 d\)"),
        (lambda: L.Pad(4, mode="circular"), "b 1 3", "wrap twice"),
        (lambda: L.Pad(1, mode="reflect", value=2), "b 1 3", 'value is for mode="constant"'),
        (lambda: L.Pad(-1), "b 1 3", "sizes from 0 up"),
        (lambda: L.Resize(4, scale=2), "b 1 3", "either a size or a scale"),
        (lambda: L.Resize(4, mode="cubic"), "b 1 3", "did you mean 'bicubic'"),
        (lambda: L.Resize(4, mode="bilinear"), "b 1 3", "needs 2 spatial axes"),
        (lambda: L.Resize(4, antialias=True), "b 1 3 3", "for linear and bicubic"),
    ],
)
def test_a_mistake_gets_its_fix(make, pattern, message):
    with pytest.raises(ValueError, match=message):
        make()(rv.Input(pattern))
