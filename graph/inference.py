"""Finds a call's output: by its rule, else by running it on symbols, else on fake tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..functional.containers import deep_new
from ..shapes.dims import Dim
from ..shapes.errors import ShapeError
from ..shapes.spec import Spec
from .layer import Layer, restoring
from .misuse import explain_call
from .rules import rule_for
from .symbol import Node, Symbol, composing, leaves_of
from .wrap import Wrap

# What code raises when it is given symbols and wants true tensors.
NEEDS_TENSORS = (TypeError, AttributeError, RuntimeError, AssertionError)


def infer(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of `target(*args, **kwargs)`, with a `Spec` in place of each tensor."""
    if isinstance(target, Layer):
        try:
            return _infer_layer(target, args, kwargs)
        except (TypeError, AttributeError) as error:
            explain_call(target, args, kwargs, error)
            raise

    if hasattr(target, "shape_rule"):
        if target.shape_rule is not None:
            return _as_specs(target.shape_rule(*args, **kwargs), args, kwargs)
        return _trace(target.__wrapped__, args, kwargs)

    rule = rule_for(target)
    result = NotImplemented if rule is None else rule(target, args, kwargs)
    return _fake(target, args, kwargs) if result is NotImplemented else result


def _infer_layer(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not layer._declared:
        _declare(layer, args, kwargs)
    if layer.output_shape is not None:
        return _as_specs(layer.output_shape(*args, **kwargs), args, kwargs)
    if isinstance(layer, Wrap):  # foreign code expects true tensors
        return _fake(layer.forward, args, kwargs, layer)
    return _trace(layer.forward, args, kwargs, layer)


def _declare(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    layer.declare(*args, **kwargs)
    layer._declared = True
    dtype = _floating_dtype(args, kwargs)
    for name in layer._unallocated:
        if dtype != torch.get_default_dtype() and layer._weights[name].dtype is None:
            placeholder = getattr(layer, name)
            placeholder.data = torch.empty(placeholder.shape, dtype=dtype, device="meta")


def _floating_dtype(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    dtypes = [leaf.dtype for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Spec)]
    return next((dtype for dtype in dtypes if dtype.is_floating_point), torch.get_default_dtype())


def _as_specs(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A bare shape has the dtype of the first tensor argument, as most outputs do."""
    if isinstance(result, tuple | list) and all(isinstance(size, int | Dim) for size in result):
        tensors = (v for v in leaves_of((args, kwargs)) if isinstance(v, Spec | torch.Tensor))
        return Spec(result, next((v.dtype for v in tensors), torch.get_default_dtype()))
    leaves = leaves_of(result)
    if not leaves or not all(isinstance(leaf, Spec | torch.Tensor) for leaf in leaves):
        raise TypeError(
            f"a shape rule returns a shape, or an rv.Spec for each output; got {result!r}"
        )
    return deep_new(result, _as_spec)


def _as_spec(leaf: Any) -> Any:
    return Spec(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf


def _trace(
    body: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    layer: Layer | None = None,
) -> Any:
    """Run `body` on symbols, which is quick and gives the clearest errors."""
    node = composing.stack[-1]
    random_state = torch.get_rng_state()
    try:
        with symbolic_weights(layer, node):
            return deep_new(body(*args, **kwargs), _as_spec)
    except ShapeError:
        raise
    except NEEDS_TENSORS:
        # It wants true tensors, or has a fault that fake ones will show again.
        node.inner.clear()
        node.requirements.clear()
    finally:
        torch.set_rng_state(random_state)
    return _fake(body, args, kwargs, layer)


def _fake(
    body: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    layer: Layer | None = None,
) -> Any:
    from .fake import trace

    return trace(body, args, kwargs, layer)


@contextmanager
def symbolic_weights(layer: Layer | None, node: Node) -> Iterator[None]:
    """Put symbols in place of the weights, so that tracing neither computes nor changes them."""
    modules: list[nn.Module] = [] if layer is None else [layer]
    for module in modules:  # a sublayer does this for itself, when it is called
        modules += [child for child in module.children() if not isinstance(child, Layer)]
    tables: list[dict[str, Any]] = [t for m in modules for t in (m._parameters, m._buffers)]
    hidden = composing.hidden
    composing.hidden = hidden | {id(tensor) for table in tables for tensor in table.values()}
    with restoring(modules):
        for table in tables:
            for name, tensor in table.items():
                if isinstance(tensor, torch.Tensor):
                    table[name] = Symbol(_as_spec(tensor), Node(None, (), {}, node.site))
        try:
            yield
        finally:
            composing.hidden = hidden
