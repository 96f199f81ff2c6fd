"""What a gradient transformation is, and how its updates are applied."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..functional.trees.nodes import Path, matching_children, split
from ..shapes.compiler import with_own_code
from .leaves import as_tensor, check_shape, widen


class TransformInitFn(Protocol):
    """Makes a transformation's first state from the parameters."""

    def __call__(self, params: Any, /) -> Any: ...


class TransformUpdateFn(Protocol):
    """Returns the transformed updates and the next state, and changes none of its arguments."""

    def __call__(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]: ...


class EmptyState(NamedTuple):
    """The state of a transformation that keeps none. All instances are equal."""


class Recipe(NamedTuple):
    """The call that made a built-in transformation or schedule.

    Attributes:
        factory: The public function that was called.
        given: The arguments that the caller gave, by name, or `None` if they are `parts`.
        parts: The members, if the result is a chain.
    """

    factory: Callable[..., Any]
    given: dict[str, Any] | None
    parts: tuple[GradientTransformation, ...] | None = None

    def __repr__(self) -> str:
        if self.given is None:
            listed = [repr(part) for part in self.parts or ()]
        else:
            listed = [f"{name}={value!r}" for name, value in self.given.items()]
        return f"{self.factory.__name__}({', '.join(listed)})"

    def reduce(self) -> tuple[Any, ...]:
        """Return the call in the form that `pickle` asks for."""
        if self.given is None:
            return self.factory, self.parts
        return partial(self.factory, **self.given), ()


class _Functions(NamedTuple):
    init: TransformInitFn
    update: Callable[..., tuple[Any, Any]]


class GradientTransformation(_Functions):
    """A pair of pure functions that turn gradients into updates, over any container.

    Attributes:
        init: `init(params)` returns the first state.
        update: `update(updates, state, params=None)` returns new updates and the next state.

    Examples:
        >>> halve = optimizers.GradientTransformation(
        ...     init=lambda params: optimizers.EmptyState(),
        ...     update=lambda updates, state, params=None: (updates / 2, state),
        ... )
        >>> halve.update(torch.tensor(3.0), halve.init(None))
        (tensor(1.5000), EmptyState())
    """

    _recipe: Recipe | None = None

    def __repr__(self) -> str:
        return repr(self._recipe) if self._recipe else super().__repr__()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe.reduce() if self._recipe else (type(self), tuple(self))


class GradientTransformationExtraArgs(GradientTransformation):
    """A transformation whose `update` takes further keywords, and ignores those it cannot use."""


def with_extra_args_support(tx: GradientTransformation) -> GradientTransformationExtraArgs:
    """Make `tx` accept and ignore extra keywords. One that takes them already is returned as it is.

    Examples:
        >>> tx = optimizers.with_extra_args_support(optimizers.scale(2.0))
        >>> tx.update(1.0, tx.init(None), loss=0.3)
        (tensor(2.), EmptyState())
    """
    check_transformation("with_extra_args_support", tx)
    if isinstance(tx, GradientTransformationExtraArgs):
        return tx

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        return run(tx, updates, state, params, extra_args)

    lifted = GradientTransformationExtraArgs(tx.init, with_own_cache(update))
    lifted._recipe = Recipe(with_extra_args_support, None, (tx,))
    return lifted


def apply_updates(params: Any, updates: Any) -> Any:
    """Return `params + updates` in each parameter's dtype. An update of `None` changes nothing.

    The sum is rounded to that dtype. For half-precision parameters, end the chain with
    `carry_remainder()`, so that updates below their precision add up.

    Raises:
        ShapeError: If an update is neither a scalar nor shaped like its parameter.

    Examples:
        >>> optimizers.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
        {'w': tensor([1.5000, 0.0000])}
    """
    return _add(params, updates, ())


def _add(params: Any, updates: Any, path: Path) -> Any:
    if updates is None:
        return params
    node, children = split(params) or (None, ())
    others = matching_children(params, node, updates, path)
    if node is not None:
        rows = zip(node.keys, children, others, strict=True)
        return node.build([_add(child, other, (*path, key)) for key, child, other in rows])
    param = params if isinstance(params, Tensor) else as_tensor(params)
    # Numbers and integer tensors are not cast to the default dtype, which could lose digits.
    exact = isinstance(updates, int | float) or (
        isinstance(updates, Tensor) and not updates.is_complex()
    )
    update = updates if exact else as_tensor(updates)
    if isinstance(update, Tensor) and update.ndim:
        check_shape("apply_updates", path, update, param, "parameter")
    return (widen(param) + update).to(param.dtype)


def with_own_cache(update: Callable[..., tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
    """Give `update` its own code object, since `torch.compile` limits the recompiles of each."""
    return update if torch.compiler.is_compiling() else with_own_code(update, "update")


def run(
    tx: GradientTransformation, updates: Any, state: Any, params: Any, extra_args: dict[str, Any]
) -> tuple[Any, Any]:
    """Call `tx.update`, with `params` if there are any and `extra_args` if it takes them."""
    keywords = extra_args if isinstance(tx, GradientTransformationExtraArgs) else {}
    if params is None:
        return tx.update(updates, state, **keywords)
    return tx.update(updates, state, params, **keywords)


def check_transformation(who: str, tx: object) -> None:
    """Raise a `TypeError`, with a hint, unless `tx` is a `GradientTransformation`."""
    if isinstance(tx, GradientTransformation):
        return
    if isinstance(tx, list | tuple):
        hint = "; join several with chain(*steps)"
    elif callable(tx) and hasattr(tx, "__name__"):
        hint = f"; call it first, as in {tx.__name__}(...)"
    else:
        hint = ""
    raise TypeError(f"{who}: expected a GradientTransformation, got {type(tx).__name__}{hint}")
