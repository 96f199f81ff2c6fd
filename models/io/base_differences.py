"""Says how a model differs from the base that an adapter file was made for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ...graph import Model
from ...shapes.errors import format_dtype, format_shape
from .fingerprints import (
    WeightPrint,
    describe_layers,
    distinct_weights,
    int8_parts,
    is_cast_of,
    rounds_to,
    unquantized_name,
)
from .weights import tied_names

_ROUNDED_TWICE = (
    "\n  hint: if it has been cast or quantized more than once, load the adapter first, and "
    "convert the result"
)


def differences(base: Model, document: Mapping[str, Any], held: Iterable[str]) -> Iterator[str]:
    """Take only the first. The weights that the file has `held` may have any values in `base`."""
    yield from _layer_differences(describe_layers(base), document["layers"])
    yield from _tie_differences(ties(base), document["tied"])
    stems = set(map(unquantized_name, held))
    yield from _weight_differences(distinct_weights(base), document["base"], stems)


def ties(model: Model) -> dict[str, str]:
    """Each further name of a tied weight, and its first name. An adapter's own are left out."""
    state, own = model.state_dict(keep_vars=True), (".lora_a", ".lora_b", ".lora_alpha")
    groups = tied_names({name: x for name, x in state.items() if not name.endswith(own)})
    return {unquantized_name(k): unquantized_name(names[0]) for names in groups for k in names[1:]}


def _layer_differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[str]:
    hint = "\n  hint: if layers were added or removed after rv.lora, do the same to the base"
    for path in filter(None, {**theirs, **ours}):
        if path not in ours or path not in theirs:
            yield f"this base has {'an extra' if path in ours else 'no'} layer {path}{hint}"
        elif (now := ours[path]["class"]) != (then := theirs[path]["class"]):
            yield f"{path} is a {now}, and was a {then}"
        else:
            # An option that only one side has was added by a later release.
            for name, now in ours[path]["options"].items():
                if now != (then := theirs[path]["options"].get(name, now)):
                    yield f"{path} has {name}={_shown(now)}, and had {name}={_shown(then)}"
    for path, layer in ours.items():
        # Both end with "return", so lists of two lengths differ before the shorter one ends.
        steps = zip(layer.get("steps", ()), theirs[path].get("steps", ()), strict=False)
        for index, (now, then) in enumerate(steps):
            if now != then:
                how = "had other arguments" if now[0] == then[0] else f"was {then[0]}"
                yield f"step {index} of {path or 'the model'} is {now[0]}, and {how}"
        # A table of another length, as for a longer context, may belong to the same base.
        for name, (shape, mean) in theirs[path].get("constants", {}).items():
            now = layer.get("constants", {}).get(name, [None])
            if now[0] == shape and not math.isclose(now[1], mean, rel_tol=0.02, abs_tol=1e-6):
                yield f"{path}.{name} has other values".lstrip(".")


def _shown(option: Any) -> str:
    """An encoded option without its tag: `(3, 3)` for `{"tuple": [3, 3]}`."""
    if not isinstance(option, dict):
        return repr(option)
    ((tag, body),) = option.items()
    return str(tuple(body) if tag == "tuple" else body)


def _tie_differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterator[str]:
    for name in {**theirs, **ours}:
        now, then = (f"tied to {x[name]}" if name in x else "not tied" for x in (ours, theirs))
        if now != then:
            yield f"{name} is {now}, and was {then}"


def _weight_differences(
    weights: Mapping[str, Tensor], expected: Mapping[str, WeightPrint], held: set[str]
) -> Iterator[str]:
    stems = set(map(unquantized_name, expected))
    for name, weight in weights.items():
        if unquantized_name(name) in held:
            continue
        # A floating weight also matches if the adapter was trained over its int8 form.
        parts = {name: weight} if name in expected else int8_parts(name, weight)
        if not parts or not parts.keys() <= expected.keys():
            yield f"this base has an extra weight {name}"
        for part, x in parts.items():
            then = expected[part]
            if list(x.shape) != then["shape"]:
                yield f"{name} is {format_shape(x.shape)}, and was {format_shape(then['shape'])}"
            elif not (is_cast_of(then, x) or rounds_to(then, x)):
                is_converted = then["dtype"] != format_dtype(weight.dtype) or name not in stems
                yield f"{name} has other values{_ROUNDED_TWICE if is_converted else ''}"
    for name in sorted(stems - set(map(unquantized_name, weights))):
        yield f"this base has no weight {name}"
