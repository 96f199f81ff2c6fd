"""How a checkpoint's model, optimizer and data differ from those of the run that resumes it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ...models.io.weights import out_of_range, tied_names
from ...models.rewriting.adapted_layers import without_alphas, wrong_alphas
from ...optimizers import GradientTransformation, identity
from ...optimizers.arguments import factory_of, steps
from ...shapes.errors import format_dtype, format_shape
from ...shapes.signatures import signature_of
from ..loop import Loop

# These arguments choose random numbers or a precision, and leave the algorithm as it is.
_INCIDENTAL = ("key", "seed", "dtype")


def identity_of(loop: Loop) -> dict[str, Any]:
    """What a checkpoint records, beside the weights, to recognise its run."""
    run = loop.run
    transformation = getattr(run.optimizer, "transformation", None)
    names = {id(parameter): name for name, parameter in run.model.named_parameters()}
    groups = []
    for group in run.optimizer.param_groups:
        members = [names.get(id(parameter), "") for parameter in group["params"]]
        # Torch's optimizers match their state to parameters by position, and ours by name.
        groups.append(sorted(members) if transformation and "param_names" in group else members)
    return {
        "data": loop.source.layout,
        "data_checksum": loop.source.checksum if run.batch and run.rank == 0 else None,
        "optimizer_kind": "transformation" if transformation else type(run.optimizer).__name__,
        "transformation": transformation and _outline(transformation),
        "optimized": groups,
    }


def mismatches(state: Mapping[str, Any], loop: Loop) -> Iterator[str]:
    """Describe how `state` differs from this run. Fields that an older format lacks are skipped."""
    model, saved = loop.run.model, state["model"]
    current = without_alphas(model, model.state_dict(keep_vars=True))
    yield from _model_mismatches(without_alphas(model, saved), current)
    yield from wrong_alphas(model, saved)
    now = identity_of(loop)
    then = {**now, **state}
    if any(then[key] != now[key] for key in ("optimizer_kind", "transformation")):
        old, new = (x.get("transformation") or x["optimizer_kind"] for x in (state, now))
        yield f"the optimizer was {old!r} and is now {new!r}"
    elif then["optimized"] != now["optimized"]:
        yield "the optimizer holds other parameters, or has them in another order or other groups"
    checksum = state.get("data_checksum")
    if state["batch"] and state["data"] != now["data"]:
        yield f"it stopped within an epoch of {state['data']}, and the data is now {now['data']}"
    elif checksum and loop.run.rank == 0 and loop.source.checksum not in (None, checksum):
        yield (
            "it stopped within an epoch, and the data now has other values or another order; "
            "seed whatever makes or splits it"
        )


def _model_mismatches(saved: Mapping[str, Any], current: Mapping[str, Any]) -> Iterator[str]:
    for name in {**current, **saved}:
        old, new = saved.get(name), current.get(name)
        if name not in saved or name not in current:
            yield f"{name} is only in the {'checkpoint' if name in saved else 'model'}"
        elif _shape(old) != _shape(new):
            yield f"{name} is {_shape(old)} in the checkpoint and {_shape(new)} in the model"
        elif torch.is_tensor(old) and torch.is_tensor(new):
            value = out_of_range(old, new.dtype)
            if value is not None:
                yield f"{name} holds {value}, which the model's {format_dtype(new.dtype)} cannot"
    for first, *others in tied_names(current):
        for name in others:
            if _differ(saved.get(first), saved.get(name)):
                yield f"{first} and {name} are tied in the model, but differ in the checkpoint"


def _shape(value: Any) -> str:
    return format_shape(getattr(value, "shape", ()))


def _differ(a: Any, b: Any) -> bool:
    comparable = isinstance(a, Tensor) and isinstance(b, Tensor) and a is not b
    return comparable and not torch.equal(a, b)


def _outline(transformation: GradientTransformation) -> str:
    """The steps and their flags, without numbers or schedules: `clip() > adam(nesterov=True)`.

    Checkpoints store this text, so it uses public names alone and leaves out default arguments.
    """
    parts = [part for part in steps(transformation, named=True) if factory_of(part) is not identity]
    return " > ".join(map(_step, parts)) or "identity()"


def _step(step: Any) -> str:
    if hasattr(step, "made_by"):  # by `inject_hyperparams`
        (factory, *_), args, kwargs = step.made_by
        given = signature_of(factory).bind(*args, **kwargs).arguments
        return f"inject_hyperparams({_call(factory, given)})"
    if step._recipe is None:
        return _name(step.update)
    return _call(step._recipe.factory, step._recipe.given)


def _call(factory: Any, given: Mapping[str, Any]) -> str:
    shown = []
    for name, parameter in signature_of(factory).parameters.items():
        value = given.get(name, parameter.default)
        if value is parameter.default or not {*name.split("_")}.isdisjoint(_INCIDENTAL):
            continue
        if isinstance(value, GradientTransformation):
            shown.append(_outline(value))
        elif name == "transforms":  # of `partition`
            shown += sorted(f"{label}: {_outline(part)}" for label, part in value.items())
        elif value is None or isinstance(value, bool | str):
            shown += [f"{name}={value}"] if value != parameter.default else []
        elif parameter.default is None:  # an option that is off by default, such as momentum
            shown.append(f"{name}=...")
    return f"{_name(factory)}({', '.join(shown)})"


def _name(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__qualname__", type(function).__name__)
