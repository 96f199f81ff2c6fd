"""Gradients and directional derivatives of functions and modules, on `torch.func`.

Arguments and outputs may be any containers, and arguments may be numbers or arrays. A module
that the function calls keeps its buffers unchanged, and gets no `.grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...shapes.errors import ShapeError, format_shape
from ..creation.conversion import NUMERIC
from ..trees.containers import deep_new, deep_unflatten
from ..trees.paths import leaves_by_path
from .flat_call import Argnums, FlatCall, at, not_a_tensor, transformed


def grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Make a function that returns the gradient of `fn`.

    Args:
        fn: Returns a tensor of shape `()` or `(1,)`, or a container of those, which are summed.
        argnums: Which positional arguments to differentiate. An int gives one gradient shaped like
            that argument; a sequence gives a tuple of them.
        has_aux: Whether `fn` returns `(output, aux)`. The result is then `(gradient, aux)`.

    Examples:
        >>> F.grad(lambda p: p["a"] * p["b"] ** 2)({"a": 2.0, "b": 3.0})
        {'a': tensor(9.), 'b': tensor(12.)}
    """

    def gradient(*args: Any, **kwargs: Any) -> Any:
        _, aux, gradients = _differentiate("grad", fn, args, kwargs, argnums, has_aux)
        return (gradients, aux) if has_aux else gradients

    return transformed("grad", fn, gradient)


def value_and_grad(
    fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """As `grad`, returning `(output, gradient)`, or `((output, aux), gradient)` with `has_aux`.

    The order is JAX's, the reverse of `torch.func.grad_and_value`.

    Examples:
        >>> F.value_and_grad(lambda x: x**2)(3.0)
        (tensor(9.), tensor(6.))
    """

    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, aux, gradients = _differentiate("value_and_grad", fn, args, kwargs, argnums, has_aux)
        return ((value, aux) if has_aux else value), gradients

    return transformed("value_and_grad", fn, both)


def vjp(fn: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Call `fn(*primals)`, and make the function that multiplies a vector by its Jacobian.

    Returns:
        `(output, pullback)`, then `aux` with `has_aux`. `pullback(cotangent)` takes a container
        like the output and returns a tuple with a gradient for each primal.

    Examples:
        >>> output, pullback = F.vjp(torch.square, torch.tensor([1.0, 2.0]))
        >>> pullback(torch.tensor([1.0, 10.0]))
        (tensor([ 2., 40.]),)
    """
    call = FlatCall("vjp", fn, primals, {}, tuple(range(len(primals))), has_aux, first_order=True)
    leaves, flat_pullback, aux_tensors = call.pull()
    output, aux = call.output_and_aux(aux_tensors)

    def pullback(cotangent: Any) -> Any:
        cotangents = call.directions("cotangent", cotangent, output, leaves)
        return call.per_argument(flat_pullback(cotangents))

    return (output, pullback, aux) if has_aux else (output, pullback)


def jvp(
    fn: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    has_aux: bool = False,
) -> tuple[Any, ...]:
    """Call `fn(*primals)`, and find its derivative in the direction of `tangents`.

    Returns:
        `(output, tangent)`, then `aux` with `has_aux`.

    Examples:
        >>> F.jvp(torch.square, (3.0,), (0.5,))
        (tensor(9.), tensor(3.))
    """
    if not isinstance(primals, (tuple, list)) or not isinstance(tangents, (tuple, list)):
        raise TypeError("jvp: primals and tangents must be tuples, with an item for each argument")
    call = FlatCall("jvp", fn, primals, {}, tuple(range(len(primals))), has_aux)
    directions = call.directions("tangent", tuple(tangents), tuple(primals), call.primals)
    leaves, aux_tensors = call.pushforward()(directions)
    output, aux = call.output_and_aux(aux_tensors)
    tangent = deep_unflatten(call.output_structure, leaves)
    return (output, tangent, aux) if has_aux else (output, tangent)


def validate_scalar_output(output: Any) -> None:
    """Check that `output` has shape `()` or `(1,)`, or is a container of such values.

    Raises:
        ShapeError: With the path and the shape of the first leaf that is anything else.

    Examples:
        >>> F.validate_scalar_output({"loss": torch.ones(1), "penalty": 0.5})
    """
    leaves = leaves_by_path(output)
    if not leaves:
        raise ShapeError(f"a gradient needs a scalar output, got {output!r}")
    for path, leaf in leaves.items():
        if not isinstance(leaf, (Tensor, *NUMERIC)):
            got = type(leaf).__name__
        elif (shape := tuple(getattr(leaf, "shape", ()))) not in ((), (1,)):
            got = f"shape {format_shape(shape)}"
        else:
            continue
        others = "pass has_aux=True to return other values" if path else "use jacrev"
        raise ShapeError(
            f"a gradient needs a scalar output, of shape () or (1,), got {got}{at(path)}",
            hint=f"reduce it with .sum() or .mean(), or {others}",
        )


def create_ones_like_cotangent(output: Any) -> Any:
    """Replace each tensor in `output` with ones: the cotangent of its sum. Other leaves stay.

    Examples:
        >>> F.create_ones_like_cotangent({"loss": torch.tensor(3.0), "step": 7})
        {'loss': tensor(1.), 'step': 7}
    """
    return deep_new(output, lambda x: torch.ones_like(x) if isinstance(x, Tensor) else x)


def _differentiate(
    who: str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    argnums: Argnums,
    has_aux: bool,
) -> tuple[Any, Any, Any]:
    def check(output: Any) -> None:
        validate_scalar_output(output)
        for path, leaf in leaves_by_path(output).items():
            # A term that went through `.item()` would drop out of the sum's gradient unnoticed.
            if not isinstance(leaf, (Tensor, int)):
                raise not_a_tensor(who, path, leaf)

    call = FlatCall(who, fn, args, kwargs, argnums, has_aux, first_order=True, check_output=check)
    leaves, pullback, aux_tensors = call.pull()
    call.check_real("outputs", leaves)
    gradients = pullback(create_ones_like_cotangent(leaves))
    return *call.output_and_aux(aux_tensors), call.per_argument(gradients)
