"""Clear errors for a layer that is constructed or called the way another library would have it."""

from __future__ import annotations

import difflib
import functools
import inspect
from typing import Any, cast

from ...shapes.compiler import Function
from ...shapes.signatures import signature_of

# What torch.nn and Keras call our arguments.
_OUR_NAMES = {
    "axis": ["dim", "channels"],
    "bias_initializer": ["bias_init"],
    "data_format": ["channels"],
    "dilation_rate": ["dilation"],
    "embedding_dim": ["features"],
    "epsilon": ["eps"],
    "hidden_size": ["units"],
    "input_dim": ["vocabulary"],
    "kernel_initializer": ["weight_init"],
    "key_dim": ["head_dim"],
    "num_embeddings": ["vocabulary"],
    "num_groups": ["groups"],
    "num_heads": ["heads"],
    "out_channels": ["filters"],
    "out_features": ["units"],
    "output_dim": ["features"],
    "p": ["rate"],
    "pool_size": ["kernel_size"],
    "use_bias": ["bias"],
}
_INFERRED = {"in_features", "in_channels", "input_size", "input_shape", "num_features", "embed_dim"}
_HINTS = {
    "batch_first": "the batch always comes first",
    "bidirectional": "see L.Bidirectional",
    "num_layers": "stack one layer after another",
    "device": "give it to rv.Model",
    "dtype": "give it to rv.Model",
}
_SIZES_ARE_INFERRED = "the input's size is inferred, so leave it out"


def explaining_misuse(init: Function) -> Function:
    """Wrap a layer's `__init__`, so that an error about its arguments suggests a fix."""

    @functools.wraps(init)
    def construct(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            init(self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ is None or error.__traceback__.tb_next is not None:
                raise  # it came from the body, so the arguments did fit
            raise _with_fix(self, signature_of(init.__get__(self)), args, kwargs, error) from None

    return cast(Function, construct)


def explain_call(layer: Any, args: Any, kwargs: Any, error: Exception) -> None:
    """Raise something clearer than `error` if the layer was not called as it must be."""
    name = type(layer).__name__
    if "_modules" not in vars(layer):
        raise TypeError(f"{name}.__init__ must call super().__init__() first") from None
    signature = signature_of(layer.forward)
    call = f"{name} is called with {usage(signature)}"
    try:
        signature.bind(*args, **kwargs)
    except TypeError as problem:
        takes_list = "Sequence" in str(next(iter(signature.parameters.values()), ""))
        raise TypeError(f"{call}: {problem}{'; pass them as one list' * takes_list}") from None
    culprit = getattr(error, "obj", layer)
    if isinstance(culprit, list | tuple | dict) and getattr(error, "name", "") in ("shape", "ndim"):
        raise TypeError(f"{call}, and got a {type(culprit).__name__} for one tensor") from None


def require_callable(item: Any, what: str) -> None:
    """Refuse a class, a list or a value where a layer, a module or a function belongs."""
    if isinstance(item, type) or not callable(item):
        fix = "unpack it with *" if isinstance(item, list | tuple) else "construct one"
        raise TypeError(f"{what} is {item!r}, not a layer; {fix}")


def usage(signature: inspect.Signature) -> str:
    """A signature's names alone: `(units, *, bias, name)`."""
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def _with_fix(layer: Any, signature: Any, args: Any, kwargs: Any, error: TypeError) -> TypeError:
    problem = str(error).partition("() ")[2]
    unknown = [key for key in kwargs if key not in signature.parameters]
    hint = _keyword_hint(unknown[0], signature) if unknown else None
    if len(args) > _positions(signature):
        problem, hint = "got too many arguments", f"{_SIZES_ARE_INFERRED}; options go by keyword"
    message = f"{type(layer).__name__} {problem}; it takes {usage(signature_of(layer.__init__))}"
    return TypeError(f"{message}\n  hint: {hint}" if hint else message)


def _positions(signature: inspect.Signature) -> float:
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return float("inf")
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)


def _keyword_hint(key: str, signature: inspect.Signature) -> str | None:
    if key in _INFERRED:
        return _SIZES_ARE_INFERRED
    known = [*signature.parameters]
    ours = [name for name in _OUR_NAMES.get(key, ()) if name in known]
    ours = ours or difflib.get_close_matches(key, known, n=1)
    return _HINTS.get(key) or (f"write {ours[0]}=" if ours else None)
