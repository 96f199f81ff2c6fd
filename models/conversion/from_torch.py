"""`from_torch`: checks its arguments, and takes a module through each stage of conversion."""

from __future__ import annotations

import inspect
import re
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...functional.trees.containers import deep_new
from ...functional.trees.leaves import leaves_of
from ...graph import Input, Model
from ...graph.builder import symbolic_arguments
from ...graph.layer import HOOKS
from ...graph.module_state import restoring_generators
from ...graph.symbol import symbols_in
from ...shapes.callsite import Site, is_library
from ..io.weights import require_built
from .composition import compose, require
from .errors import ConversionError, UnsavableCall
from .members import Members
from .size_branches import SizeBranch, SizeBranches, first_examples, trace_both_modes
from .size_search import find_sizes
from .tracing.tracer import FailedTrace, Tracer, site_of
from .tracing.value_branches import UnknownBranch
from .variants import check_index_loops, in_other_precision, mark_precision, mark_random_branches
from .verification import Verifier


def from_torch(module: nn.Module, *patterns: Any, kwargs: Mapping[str, Any] | None = None) -> Model:
    """A model that computes what `module` does, with its own copy of the weights.

    The calls in `forward` become steps, and torch's stock layers become Ranvier's. Paths,
    `state_dict` keys, ties, dtypes, frozen weights and modes stay, and the model follows `train()`
    and `eval()`. Its outputs and gradients are compared with the module's before it is returned.

    Args:
        patterns: A pattern or an example tensor for each positional argument of `forward`, or a
            container of them. Anything else is passed as it is, and is no input of the model.
        kwargs: Keyword arguments, likewise. Here text is passed as text; use `rv.Input(pattern)`.

    Raises:
        ValueError: If the module does something that steps cannot, such as branch on a tensor's
            values. The message gives the line and the way out.

    Examples:
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> model = rv.from_torch(net, "batch 4")
        >>> model.get_submodule("2"), model.state_dict().keys() == net.state_dict().keys()
        (Dense(2), True)
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"from_torch takes an nn.Module, not {type(module).__name__}")
    args, options = symbolic_arguments(patterns, kwargs)
    if not symbols_in((args, options)):
        raise TypeError(
            'from_torch needs a pattern for each input: rv.from_torch(module, "batch 3"), or for '
            'a keyword, kwargs={"mask": rv.Input("batch seq: bool")}'
        )
    require_built(module)
    tensors = [x for x in leaves_of((patterns, kwargs)) if isinstance(x, Tensor | np.ndarray)]
    inputs = symbols_in((args, options))
    given = (
        dict(zip(inputs, map(torch.as_tensor, tensors), strict=True))
        if len(tensors) == len(inputs)
        else {}
    )
    try:
        return convert(module, args, options, given)
    except ConversionError as error:
        refusal = ConversionError(error.fact, error.hint, error.site, type(module).__name__)
        raise refusal from error.__cause__


@torch.inference_mode(False)
@restoring_generators()
def convert(
    module: nn.Module, args: Any, kwargs: dict[str, Any], given: Any, *, to_inline: bool = False
) -> Model:
    """Convert a call whose tensors are `Input`s. `given` holds example tensors for some.

    Args:
        to_inline: The model is to take the module's place. It then shares the module's tensors,
            and must take every size that the module takes.
    """
    _require_plain(module)
    inputs, args, kwargs, renewed = _named_inputs(module, args, kwargs)
    tracer = Tracer(Members(module, shares_tensors=to_inline), args, kwargs)
    for x in tracer.inputs:
        if x.pattern.dtype == "float":
            x._dtype = tracer.members.dtype
    given = {renewed[x]: tensor for x, tensor in given.items()}
    # For the compiler, a library may call an operator of its own in place of one of torch's.
    for tracer.as_compiled in (True, False):
        try:
            return _from_any_side(tracer, inputs, given, to_inline)
        except FailedTrace as failure:
            if tracer.as_compiled or not isinstance(failure.error, UnknownBranch):
                error = failure.error
            if not isinstance(error, UnsavableCall):
                break
    if isinstance(error, ConversionError):
        raise error
    frames = [*traceback.walk_tb(error.__traceback__)]
    sites = (Site(f.f_code.co_filename, line) for f, line in reversed(frames) if not is_library(f))
    hint = "check the patterns against the arguments of forward"
    if any(isinstance(value, str) for value in kwargs.values()):
        hint += "; in kwargs text is passed as text, so write rv.Input(pattern) for a tensor"
    fact = f"its forward raised {type(error).__name__}: {error}"
    raise ConversionError(fact, hint, next(sites, None)) from error


def _from_any_side(tracer: Tracer, *arguments: Any) -> Model:
    """The sizes first traced may take a shortcut, and the other side of the branch suit all."""
    start = first_examples(tracer.inputs)
    branches: list[SizeBranch] = []
    while len(branches) <= 2 * len(start):
        try:
            model = _most_general(tracer, start, *arguments)
        except SizeBranch as branch:
            branches.append(branch)
            start = branch.sizes
            continue
        except (ConversionError, FailedTrace):
            if not branches:
                raise
            break
        needs = [requirement.needed_by for requirement in model._graph.requirements]
        if not any(f"branch at {branch.site}" in who for branch in branches for who in needs):
            return model
        break
    raise branches[0]


def _most_general(tracer: Tracer, start: dict[str, int], *arguments: Any) -> Model:
    """The model traced at `start`, unless one traced at sizes that it refuses takes both."""
    model, missed = _trace_and_verify(tracer, start, *arguments)
    if missed:
        with suppress(ConversionError, FailedTrace):
            other, still_missed = _trace_and_verify(tracer, missed[0], *arguments)
            rules = other._graph.requirements
            if len(still_missed) < len(missed) and find_sizes(rules, start) == start:
                return other
    return model


def _trace_and_verify(
    tracer: Tracer, start: dict[str, int], inputs: list[Any], given: Any, to_inline: bool
) -> tuple[Model, list[dict[str, int]]]:
    """The model, and any sizes that were seen to suit the module but not the model."""
    examples, traces = trace_both_modes(tracer, start)
    layers = len(tracer.members.layers)
    others = [in_other_precision(tracer, training, examples) for training in (False, True)]
    if len(tracer.members.layers) < layers:  # some are called with autocast turned off
        examples, traces = trace_both_modes(tracer, start)
    for training, trace, other in zip((False, True), traces, others, strict=True):
        check_index_loops(tracer, trace, training, examples)
        mark_random_branches(tracer, trace, training, examples)
        mark_precision(trace, other, tracer.members.dtype)
    model = compose(tracer, inputs, training=traces[1], evaluation=traces[0])
    if keys := model.state_dict().keys() ^ tracer.module.state_dict().keys():
        raise ConversionError(
            f"its state_dict is not just its parameters and buffers, as with {min(keys)}",
            "remove its state_dict hooks and extra state",
        )
    verifier = Verifier(tracer, model, inputs, given, examples, traces)
    branches = SizeBranches(tracer, verifier, examples, traces)
    require(model, list(branches.requirements()))
    verifier.verify()
    if to_inline:
        verifier.verify_requirements()
    model._plans, model._passed = {}, {}
    return model, branches.missed


def _named_inputs(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], Any, Any, dict[Any, Input]]:
    """New inputs, named as `forward` names them.

    Returns the model's arguments, the module's `args` and `kwargs`, and each new input by the old.
    """
    parameters = inspect.signature(module.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    order = {p.name: position for position, p in enumerate(parameters)}
    kwargs = dict(sorted(kwargs.items(), key=lambda item: order.get(item[0], len(order))))
    named = {
        x: name
        for name, x in (*zip(names, args, strict=False), *kwargs.items())
        if isinstance(x, Input)
    }
    renewed: dict[Any, Input] = {}
    for x in symbols_in((args, kwargs)):
        if not isinstance(x, Input) or x in renewed or x.default is None:
            raise TypeError(
                "from_torch takes a new rv.Input for each tensor, with no default of None"
            )
        renewed[x] = Input(x.pattern, name=named.get(x, x.name), default=x.default)
    for name, value in kwargs.items():
        if symbols_in(value) and not isinstance(value, Input):
            raise TypeError(f"pass the container of inputs for {name} by position")
    args, kwargs = deep_new((args, kwargs), lambda x: renewed[x] if isinstance(x, Input) else x)
    return [x for x in (*args, *kwargs.values()) if symbols_in(x)], args, kwargs, renewed


def _library_of(function: Any) -> str | None:
    """The installed package that defines a function."""
    site = site_of(function)
    found = site and re.search(r"(?:site|dist)-packages[/\\](\w+)", site.file)
    return found[1] if found else None


def _require_plain(root: nn.Module) -> None:
    # A forward hook from a module's own library, such as `weight_norm`'s, is traced as its code.
    libraries = {_library_of(type(module).forward) for module in root.modules()} - {None}
    for path, module in root.named_modules():
        where = path or "it"
        if isinstance(module, torch.jit.ScriptModule):
            raise ConversionError(
                f"{where} is scripted", "convert the module that it was made from"
            )
        if isinstance(module, nn.SyncBatchNorm):
            fact = f"{where} is a SyncBatchNorm, and a model would not share its statistics"
            raise ConversionError(fact, "convert the module with its ordinary batch norms")
        for table in HOOKS:
            for hook in getattr(module, table).values():
                if "backward" in table or _library_of(hook) not in libraries:
                    hint = "remove it, and register it on the converted model's layer"
                    raise ConversionError(f"{where} has a hook", hint, site_of(hook))
    tensors = dict([*root.named_parameters(), *root.named_buffers()])
    starts: dict[int, str] = {}
    for path, x in tensors.items():
        if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided:
            raise ConversionError(
                f"{path} is not a plain tensor", "convert a dense, unsharded copy"
            )
        if x.is_meta or x.device != next(iter(tensors.values())).device:
            hint = "load the weights, and move the whole module to one device"
            raise ConversionError(f"{path} is on the device {x.device}", hint)
        if x.numel() and (first := starts.setdefault(x.data_ptr(), path)) != path:
            hint = "tie them by assigning the parameter itself, not its data"
            raise ConversionError(f"{first} and {path} are two tensors in the same memory", hint)
        for hook in (
            *(x._backward_hooks or {}).values(),
            *(x._post_accumulate_grad_hooks or {}).values(),
        ):
            hint = "remove it, and register it on the converted model's parameter"
            raise ConversionError(f"{path} has a hook", hint, site_of(hook))
