"""What a passing shape check costs, against jaxtyping with beartype and against chex."""

from collections.abc import Callable, Iterator
from typing import Annotated

import chex
import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped
from torch import Tensor

import ranvier as rv

from .harness import Comparison


def comparisons(device: torch.device) -> Iterator[Comparison]:
    q, k, scores = (
        torch.ones(8, *shape, device=device) for shape in [(12, 64), (20, 64), (12, 20)]
    )

    # The bodies do no work, so that only the checks are timed.
    @rv.checked
    def ours(
        q: Annotated[Tensor, rv.Shape("b t d: float")],
        k: Annotated[Tensor, rv.Shape("b s d: float")],
    ) -> Annotated[Tensor, rv.Shape("b t s: float")]:
        return scores

    @jaxtyped(typechecker=beartype)
    def theirs(q: Float[Tensor, "b t d"], k: Float[Tensor, "b s d"]) -> Float[Tensor, "b t s"]:  # noqa: F722
        return scores

    for attend in (ours, theirs):
        attend(q, k)
        for wrong in [(q, k[..., :5]), (q.long(), k), (k, q)]:
            must_refuse(attend, *wrong)
    yield Comparison(
        "Check two annotated arguments and a result",
        "jaxtyping with beartype",
        lambda: ours(q, k),
        lambda: theirs(q, k),
        target=8,
    )

    must_refuse(rv.assert_shape, scores, "batch seq 64")
    must_refuse(chex.assert_shape, scores, (None, None, 64))
    yield Comparison(
        "Assert a shape pattern",
        "chex.assert_shape",
        lambda: rv.assert_shape(q, "batch seq 64"),
        lambda: chex.assert_shape(q, (None, None, 64)),
        target=2,
    )


def must_refuse(check: Callable[..., object], *arguments: object) -> None:
    try:
        check(*arguments)
    except (ValueError, TypeError, AssertionError):
        return
    raise RuntimeError(f"{check.__name__} accepted a wrong shape")
