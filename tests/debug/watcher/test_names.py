"""Axis names from assertions, einops's patterns and jaxtyping's annotations."""

import pytest
import torch
from torch import Tensor, nn

import ranvier as rv

from .programs import dense, embedded, failure, mistake, valid, watched

interop = pytest.mark.interop


@mistake("axis-mismatch", "'batch', but the batch is axis 1", "transpose at")
def test_two_assertions_disagree_about_the_batch(wrong):
    x = torch.randn(4, 7, 3)
    rv.assert_shape(x, "batch time d")
    x = x.transpose(0, int(wrong))
    rv.assert_shape(x, "batch steps _")  # here


@mistake("axis-mismatch", "'height', but that is axis 1")
def test_two_assertions_in_one_function_disagree(wrong):
    x = torch.randn(4, 7)
    rv.assert_shape(x, "height width")
    rv.assert_shape(x.T if wrong else x, "height width")  # here


def product(a, b):
    rv.assert_shape(a, "n m")
    rv.assert_shape(b, "m p")
    rv.assert_shape(a, "n m")
    return a @ b


@valid
def test_names_are_free_again_in_the_next_call(batch, length, width):
    x = torch.randn(length, width)
    product(x, x.T)
    product(x.T, x)
    for _ in range(2):
        rv.assert_shape(x, "rows columns")
        x = x.T


def rules(program):
    return [finding.rule for finding in watched(program)]


@interop
def test_einops_lends_its_names():
    import einops
    from einops.layers.torch import Rearrange

    def program():
        x = einops.rearrange(torch.randn(2, 5, 6), "b t (h d) -> b h t d", h=2)
        y = Rearrange("n ... c -> c n ...")(torch.randn(2, 5, 6))
        z = einops.einsum(torch.randn(2, 3), torch.randn(3, 4), "i k, k j -> j i")
        names = [[axis.name for axis in rv.explain(each)] for each in (x, y, z)]
        assert names == [["b", "h", "t", "d"], ["c", "n", None], ["j", "i"]]
        nn.GRU(6, 3)(einops.rearrange(x, "b h t d -> b t (h d)"))

    assert rules(program) == ["batch-first"]


@interop
@valid
def test_generic_letters_prove_nothing(batch, length, width):
    from einops import rearrange

    x, context = embedded(batch, length, width), embedded(batch, length, width)
    query = rearrange(dense(x), "b n (h d) -> b h n d", h=2)
    key = rearrange(dense(context), "b m (h d) -> b h d m", h=2)
    keep = rearrange(torch.rand(batch, length) > 0.2, "b n -> b 1 1 n")
    (query @ key).masked_fill(~keep, -1e9).softmax(-1)
    flipped = nn.GRU(width, 3)(rearrange(x, "b t d -> t b d"))[0]
    nn.GRU(3, 3, batch_first=True)(rearrange(flipped, "b t d -> t b d"))


@interop
@failure(r"permute\(0, 3, 1, 2\)")
def test_channels_last_into_a_pattern(wrong):
    from einops import rearrange

    x = torch.rand(2, 6, 6, 3) if wrong else torch.rand(2, 6, 6, 3).permute(0, 3, 1, 2)
    rearrange(x, "b c (h p) (w q) -> b (h w) (c p q)", p=2, q=2)  # here


@interop
@failure("7 was 9 until conv1d")
def test_size_that_a_pattern_cannot_divide(wrong):
    from einops import rearrange

    x = nn.Conv1d(2, 4, 3, padding=int(not wrong))(torch.rand(2, 2, 9))  # here
    rearrange(x, "b f (t k) -> b t (f k)", k=3)


@interop
@pytest.mark.parametrize("decorated", [False, True])
def test_jaxtyping_lends_its_names(decorated):
    import beartype
    from jaxtyping import Float, jaxtyped

    def encode(x: Float[Tensor, "batch time 3"], layer: nn.Module):  # noqa: F722
        return layer(x)

    def encode_flipped(x: Float[Tensor, "batch *rest"] | None, layer):  # noqa: F821
        x = x.transpose(0, 1)
        return layer(x)

    wrap = jaxtyped(typechecker=beartype.beartype) if decorated else lambda function: function
    for function, wrong in ((encode, False), (encode_flipped, True)):
        for batch_first in (False, True):
            layer = nn.GRU(3, 3, batch_first=batch_first)
            found = watched(wrap(function), torch.randn(4, 4, 3), layer)
            assert [each.rule for each in found] == ["batch-first"] * (batch_first == wrong)
