"""Axis names from assertions, einops's patterns and jaxtyping's annotations."""

import weakref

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


@valid
def test_one_name_twice_is_a_table_of_pairs(batch, length, width):
    images, texts = torch.randn(batch, width), torch.randn(batch, width)
    rv.assert_shape(images, "batch d")
    rv.assert_shape(texts, "texts d")
    rv.assert_shape(images @ texts.T, "batch batch")


@interop
@valid
def test_a_helpers_batch_is_not_its_callers(batch, length, width):
    from einops import reduce
    from jaxtyping import Float

    def mix(x: Float[Tensor, "batch seq d"]):  # noqa: F722
        return dense(x)

    def pool(frames):
        return reduce(frames, "b n c -> b c", "mean")

    mix(mix(embedded(batch, length, width)).transpose(0, 1))
    nn.GRU(width, 3)(mix(embedded(length, batch, width)))
    nn.GRU(width, 3)(pool(embedded(length, batch, width))[:, None])


@interop
def test_the_callers_batch_outlasts_a_helper():
    from jaxtyping import Float

    def mix(x: Float[Tensor, "batch seq d"]):  # noqa: F722
        return dense(x)

    def encode(x: Float[Tensor, "batch seq d"]):  # noqa: F722
        return nn.GRU(4, 3)(mix(x))

    assert rules(lambda: encode(torch.randn(2, 5, 4))) == ["batch-first"]


@interop
@valid
def test_a_b_that_a_later_pattern_puts_to_other_use(batch, length, width):
    from einops import rearrange

    dense(rearrange(torch.randn(width, length), "b t -> t b"))
    frames = rearrange(torch.randn(length, 2, 2, width), "b h w c -> b (h w) c")
    nn.GRU(width, 3, batch_first=True)(rearrange(frames, "(b f) n c -> (b n) f c", b=1))


@interop
@mistake("axis-mismatch", "write 'key' in place of 'kye'")
def test_an_einsums_hint_has_the_patterns_names(wrong):
    from einops import einsum

    pattern = f"query key, {'kye' if wrong else 'key'} d -> query d"
    einsum(torch.rand(3, 5), torch.randn(5, 4), pattern)  # here


@interop
@failure("check where 'width' stands")
def test_a_failed_einsums_hint_has_the_patterns_names(wrong):
    from einops import einsum

    einsum(torch.rand(3, 5), torch.randn(4, 5 + wrong), "i width, j width -> i j")  # here


@interop
@failure("6 was 8 until conv1d", r"\A(?!(?s:.*)number of features)")
def test_size_that_an_einops_layer_cannot_divide(wrong):
    from einops.layers.torch import Rearrange

    layers = nn.Conv1d(2, 4, 3, padding=int(not wrong)), Rearrange("b f (t k) -> b t (f k)", k=4)
    nn.Sequential(*layers)(torch.rand(2, 2, 8))  # here


@interop
def test_jaxtypings_own_error_gets_the_history():
    import beartype
    from jaxtyping import Float, TypeCheckError, jaxtyped

    @jaxtyped(typechecker=beartype.beartype)
    def weigh(x: Float[Tensor, "b d"], weights: Float[Tensor, " b"]):  # noqa: F722
        return x * weights[:, None]

    with pytest.raises(TypeCheckError) as raised, rv.watch() as watcher:
        weigh(embedded(2, 5, 8).flatten(0, 1), torch.rand(2))
    assert "10 is 2·5, flattened" in raised.value.__notes__[0]
    assert [finding.file for finding in watcher.findings] == [__file__]


@interop
def test_an_annotated_function_frees_what_it_deletes():
    from jaxtyping import Float

    def step(x: Float[Tensor, "b d"]):  # noqa: F722
        large = x * 2
        alive, x = weakref.ref(large), large + 1
        del large
        x + 1
        assert alive() is None

    assert not watched(step, torch.randn(2, 3))
