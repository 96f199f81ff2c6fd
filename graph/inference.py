"""Infers a call's output shapes: by a shape rule, else on symbols, else on fake tensors."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..functional.trees.containers import deep_new
from ..functional.trees.leaves import leaves_of
from ..ops.sizes import specs_of
from ..shapes.dims import Dim
from ..shapes.spec import Spec
from .errors.misuse import explain_call
from .fake.cache import remembered
from .layer import Layer, Module
from .module_state import restoring
from .symbol import Node, Symbol, composing
from .wrap import Wrap

_NOT_A_TENSOR = (TypeError, AttributeError, RuntimeError, AssertionError)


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
        body = target.__wrapped__
        return _trace(lambda: body(*args, **kwargs), lambda: _fake(body, args, kwargs))

    result = specs_of(target, args, kwargs)
    return remembered(_fake, target, args, kwargs) if result is None else result


def _infer_layer(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not layer._declared:
        _declare(layer, args, kwargs)
    if layer.output_shape is None:
        return _trace_layer(layer, args, kwargs)
    result = _as_specs(layer.output_shape(*args, **kwargs), args, kwargs)
    if any(isinstance(inner, Layer) and not inner._declared for inner in layer.modules()):
        from .fake.sizes import NoFormulaError

        # Only `forward` gives the sublayers their inputs, so trace it as far as it will go.
        with suppress(NoFormulaError, *_NOT_A_TENSOR):
            _trace_layer(layer, args, kwargs)
    return result


def _trace_layer(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def on_fakes() -> Any:
        copy = _shallow_copy(layer)
        with restoring(_own_modules(layer)):
            return _fake(copy.forward, args, kwargs, copy)

    if isinstance(layer, Wrap):  # a plain torch module expects real tensors
        return on_fakes()
    return _trace(lambda: forward_on_symbols(layer, args, kwargs), on_fakes)


def _declare(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    layer.declare(*args, **kwargs)
    layer._declared = True
    dtypes = [leaf.dtype for leaf in leaves_of((args, kwargs)) if isinstance(leaf, Spec)]
    dtype = next((dtype for dtype in dtypes if dtype.is_floating_point), torch.get_default_dtype())
    for name in layer._unallocated:
        if dtype != torch.get_default_dtype() and layer._weights[name].dtype is None:
            placeholder = getattr(layer, name)
            placeholder.data = torch.empty(placeholder.shape, dtype=dtype, device="meta")


def _as_specs(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Turn a shape rule's result into `Spec`s. A bare shape takes the first tensor's dtype."""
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


def _trace(on_symbols: Callable[[], Any], on_fakes: Callable[[], Any]) -> Any:
    """Try symbols first, since they are quicker than fake tensors and give clearer errors."""
    node = composing.stack[-1]
    random_state = torch.get_rng_state()
    try:
        return deep_new(on_symbols(), _as_spec)
    except Exception as error:
        if not needs_tensors(error):
            raise
        node.inner.clear()
        node.requirements.clear()
    finally:
        torch.set_rng_state(random_state)
    return on_fakes()


def needs_tensors(error: Exception) -> bool:
    """True if `error` may come from passing symbols, so that fake tensors are worth a try."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_torchs = frame.f_globals.get("__name__", "").startswith("torch.")
    return isinstance(error, _NOT_A_TENSOR) or (type(error) is ValueError and is_torchs)


def _fake(*call: Any) -> Any:
    from .fake.run import TracedCall
    from .fake.trace import trace

    return trace(TracedCall(*call))


def forward_on_symbols(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a copy of `layer` that has symbols for weights: nothing is computed or changed."""
    copy, site = _shallow_copy(layer), composing.stack[-1].site
    tables: list[Any] = [t for m in _own_modules(copy) for t in (m._parameters, m._buffers)]
    for table in tables:
        for name, tensor in table.items():
            if isinstance(tensor, torch.Tensor):
                table[name] = Symbol(_as_spec(tensor), Node(None, (), {}, site))
    with restoring(_own_modules(layer)):  # a closure may still reach the original
        return copy.forward(*args, **kwargs)


def _shallow_copy(module: Module) -> Module:
    """A copy that shares its tensors and Ranvier's layers, but not the dicts that hold them.

    What a traced `forward` assigns to it cannot affect another thread that is running `module`.
    """
    if isinstance(module, torch.jit.ScriptModule):
        return module
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    vars(copy).update(_parameters=dict(module._parameters), _buffers=dict(module._buffers))
    vars(copy)["_modules"] = {
        name: child if child is None or isinstance(child, Layer) else _shallow_copy(child)
        for name, child in module._modules.items()
    }
    return copy


def _own_modules(root: nn.Module) -> list[nn.Module]:
    """`root` and the torch modules in it. A sublayer is traced by itself, when it is called."""
    modules = [root]
    for module in modules:
        modules += [
            c for c in module.children() if not isinstance(c, Layer | torch.jit.ScriptModule)
        ]
    return modules
