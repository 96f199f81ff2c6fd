"""Fingerprints of a model's layers and weights, which a cast or `quantize` does not change.

`lora` takes the fingerprint of its base, so that `save_adapter` can tell what has changed since.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ...graph import Layer, Model
from ...graph.data_dependent import Renaming
from ...graph.steps import FIRST_VALUE, Slot
from ...shapes.dims import Dim, evaluate, names_in
from ...shapes.errors import format_dtype
from ..rewriting.adapted_layers import LowRank, rounded, unadapted, without_alphas
from .arguments import named_arguments
from .comparison import unsaved_buffers
from .converted import saved_outputs
from .json_values import Encoder, UnsavableError
from .safetensors_files import text_checksum
from .weights import tied_names

_CASTS = {format_dtype(dtype): dtype for dtype in (torch.float32, torch.float16, torch.bfloat16)}
# The arguments that make no difference to what a built layer computes.
_INCIDENTAL = re.compile(r"name|device|dtype|init|.*_init")
_INT8_PART = re.compile(r"(.*\bweight\w*)_(?:int8|scale)")


class WeightPrint(TypedDict):
    shape: list[int]
    dtype: str
    checksums: dict[str, str]  # for its own dtype, and for each that it could be cast down to


class Fingerprint(TypedDict):
    layers: dict[str, dict[str, Any]]
    weights: dict[str, WeightPrint]


def fingerprint(model: Model) -> Fingerprint | None:
    """`None` if some weight has no values to read, as on the meta device."""
    weights = {name: x for name, x in distinct_weights(model).items() if isinstance(x, Tensor)}
    if not all(map(has_values, weights.values())):
        return None
    prints: dict[str, WeightPrint] = {}
    for name, weight in weights.items():
        prints |= {part: _weight_print(x) for part, x in int8_parts(name, weight).items()}
    prints |= {name: _weight_print(weight) for name, weight in weights.items()}
    return {"layers": describe_layers(model), "weights": prints}


def remember_base(model: Model, base: Fingerprint | None) -> None:
    vars(model)["_lora_base"] = base


def remembered_base(model: Model) -> Fingerprint | None:
    """The fingerprint that `lora` left on `model`, or on the adapted models inside it."""
    found: Fingerprint = {"layers": {}, "weights": {}}
    for path, module in reversed(list(model.named_modules())):  # the outermost has the last word
        if (base := vars(module).get("_lora_base")) and has_adapter(module):
            found["layers"] |= {f"{path}.{k}".strip("."): v for k, v in base["layers"].items()}
            found["weights"] |= {f"{path}.{k}".strip("."): v for k, v in base["weights"].items()}
    return found if found["layers"] else None


def has_adapter(model: nn.Module) -> bool:
    return any(isinstance(module, LowRank) for module in model.modules())


def distinct_weights(model: nn.Module) -> dict[str, Any]:
    """The state dict, with a tied tensor under its first name only."""
    state = without_alphas(model, model.state_dict(keep_vars=True))
    return {names[0]: state[names[0]] for names in tied_names(state)}


def has_values(x: Any) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
    return is_plain and not (x.is_meta or x.is_quantized)


def unquantized_name(name: str) -> str:
    """`head.weight` for `head.weight_int8` and `head.weight_scale`. Any other name is kept."""
    part = _INT8_PART.fullmatch(name)
    return name if part is None else part[1]


def int8_parts(name: str, weight: Tensor) -> dict[str, Tensor]:
    """The tensors that `quantize` would put in place of this one, if any."""
    names = f"{name}_int8", f"{name}_scale"
    is_matrix = weight.ndim > 1 and weight.numel() and weight.is_floating_point()
    if is_matrix and unquantized_name(names[0]) == name == unquantized_name(name):
        with suppress(ValueError):  # it is not finite
            return dict(zip(names, rounded(weight.detach()), strict=True))
    return {}


def is_cast_of(expected: WeightPrint | None, x: Tensor) -> bool:
    """True if `x` is the fingerprinted tensor, or what `.to(dtype)` makes of it."""
    if expected is None or list(x.shape) != expected["shape"]:
        return False
    checksums = expected["checksums"]
    if checksums.get(format_dtype(x.dtype)) == _checksum(x):
        return True
    casts = ((name, x.detach().to(_CASTS[name])) for name in _CASTS if name in checksums)
    return x.is_floating_point() and any(
        torch.equal(cast.to(x.dtype), x) and _checksum(cast) == checksums[name]
        for name, cast in casts
    )


def rounds_to(expected: WeightPrint, x: Tensor) -> bool:
    """True if casting `x` gives the fingerprinted tensor."""
    dtype = _CASTS.get(expected["dtype"])
    return dtype is not None and x.is_floating_point() and is_cast_of(expected, x.to(dtype))


def _weight_print(x: Tensor) -> WeightPrint:
    casts = [d for d in _CASTS.values() if x.is_floating_point() and d.itemsize <= x.itemsize]
    checksums = {format_dtype(d): _checksum(x, d) for d in dict.fromkeys([x.dtype, *casts])}
    return {"shape": list(x.shape), "dtype": format_dtype(x.dtype), "checksums": checksums}


def _checksum(x: Tensor, dtype: torch.dtype | None = None) -> str:
    """The CRC-32 of `x` as `dtype`. Casting it in parts needs no second copy of a large weight."""
    crc = 0
    for part in x.detach().flatten().split(2**18):
        values = torch.empty(part.shape, dtype=dtype or x.dtype, device="cpu").copy_(part)
        crc = zlib.crc32(values.view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def describe_layers(model: Model) -> dict[str, dict[str, Any]]:
    """By path, the class and the options of each layer, as it is without adapter or int8."""
    modules = model.named_modules(remove_duplicate=False)
    return {path: _describe(unadapted(module)) for path, module in modules}


def _describe(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, Model):
        return {
            "class": "Model",
            "options": {},
            "steps": _steps(module),
            "constants": _constants(module),
        }
    if isinstance(module, Layer):
        options = named_arguments(module)
        assigned = vars(module).items()
        options |= {k: v for k, v in assigned if k in options and isinstance(v, int | float)}
    else:
        options = {k: getattr(module, k, None) for k in getattr(module, "__constants__", ())}
    kept = {name: value for name, value in options.items() if not _INCIDENTAL.fullmatch(name)}
    return {"class": type(module).__name__, "options": _Outline({}, Renaming()).each(kept)}


def _steps(model: Model) -> list[list[str]]:
    """The name of each step and a checksum of its arguments. The outputs come last."""
    graph = model._graph
    slots = [*range(FIRST_VALUE), *graph.value_slots(len(model._entry.ports))]
    numbers = {slot: number for number, slot in enumerate(slots, -FIRST_VALUE)}
    # A weight is known by its path, and a named size by where the inputs first have it.
    sizes = [size for port in model._entry.ports for size in port.spec.shape]
    names = dict.fromkeys(name for size in sizes for name in sorted(names_in([size])))
    renaming = Renaming({name: Dim.named(f"size_{count}") for count, name in enumerate(names)})
    encode = _Outline({**numbers, **dict(graph.weights)}, renaming)
    calls = [(step.name, [encode(step.args), encode.each(step.kwargs)]) for step in graph.steps]
    calls.append(("return", encode(saved_outputs(model))))
    return [[name, text_checksum(json.dumps(given, sort_keys=True))] for name, given in calls]


def _constants(model: Model) -> dict[str, list[Any]]:
    """The shape and mean magnitude of each tensor that steps read and the `state_dict` lacks.

    A checksum would not do: these are computed again on each machine, with other rounding.
    """
    found = {}
    for _, path in model._graph.weights:
        owner, _, name = path.rpartition(".")
        x = unsaved_buffers(model.get_submodule(owner)).get(name)
        if x is not None and has_values(x) and x.numel():
            values = (x if x.is_complex() else x.float()).abs()
            mean = values.nan_to_num(0).clamp(max=torch.finfo(torch.float16).max).mean()
            found[path] = [list(x.shape), mean.item()]
    return found


class _Outline(Encoder):
    """Encodes any value. One that a model file could not hold is reduced to its name."""

    def __init__(self, labels: Mapping[int, int | str], renaming: Renaming) -> None:
        self._renaming = renaming
        super().__init__(lambda x: {"value": labels[x.index]} if isinstance(x, Slot) else "layer")

    def __call__(self, value: Any) -> Any:
        try:
            return super().__call__(
                evaluate(value, self._renaming) if isinstance(value, Dim) else value
            )
        except UnsavableError:
            return {"code": str(getattr(value, "__name__", type(value).__name__))}
