"""`load_weights`: copies stored weights into a module, either all of them or none."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...graph.allocation import declared_weights, draw, replace_contents
from ...graph.layer import Layer
from ...shapes.errors import format_dtype, format_shape
from ...shapes.torch_internals import swappable
from ..rewriting.adapted_layers import without_alphas, wrong_alphas
from .filesystem import PathLike, local_path
from .load_hooks import upgraded
from .weight_files import read_weights

_WRAPPERS = {"module.": "DistributedDataParallel or L.Wrap", "_orig_mod.": "torch.compile"}


class Unmatched(NamedTuple):
    """The names that only the model has, and those that only the weights have."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def load_weights(
    model: nn.Module,
    path_or_dict: PathLike | Mapping[str, Any],
    *,
    convert: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    strict: bool = True,
) -> Unmatched:
    """Copy weights into any module, in place. Nothing changes unless everything fits.

    The model keeps its dtypes, its ties and the identity of its parameters. A tied weight may be
    given under any one of its names, or an old name that `load_state_dict` accepts. A model on the
    meta device is allocated on the default device.

    Args:
        path_or_dict: A safetensors file, a folder of shards, a torch file of tensors, or a dict.
        convert: Takes the stored dict and returns one with the model's names and layouts.
        strict: If False, missing and extra names are returned, as `missing_keys` and
            `unexpected_keys`, and a meta model initializes what is missing. Shapes must fit.

    Raises:
        ValueError: Listing every missing, extra and misshapen entry, and those with values too
            large for the model's dtype.

    Examples:
        >>> model = rv.Sequential("batch 2", L.Dense(1, bias=False, name="head"), device="meta")
        >>> _ = rv.load_weights(model, {"head.weight": torch.tensor([[1.0, 2.0]])})
        >>> model(torch.ones(1, 2)).item()
        3.0
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"load_weights takes the model first, not {type(model).__name__}")
    require_built(model)
    is_path = isinstance(path_or_dict, str | os.PathLike)
    source = os.fspath(path_or_dict) if is_path else "the weights"  # type: ignore[arg-type]
    stored = read_weights(local_path(source, "rv.load_weights")) if is_path else path_or_dict
    given = _as_dict(stored, source)
    if convert is not None:
        stored = convert(given)
        given = _as_dict(stored, "the result of convert")

    alphas = list(wrong_alphas(model, given))
    given = without_alphas(model, given)
    wanted = without_alphas(model, model.state_dict(keep_vars=True))
    groups = tied_names(wanted)
    refusals, versions = [], getattr(stored, "_metadata", {})
    try:
        given = upgraded(model, given, versions, chain(*_unmatched(groups, given)))
    except RuntimeError as error:
        refusals = [line.strip() for line in str(error).splitlines()]
    unmatched = _unmatched(groups, given)
    problems = [line for names in groups for line in _mismatches(names, wanted, given)] or refusals
    problems += alphas
    if strict or problems or given.keys().isdisjoint(wanted):
        problems += [f"missing: {_listed(name, wanted)}" for name in unmatched.missing_keys]
        problems += [f"extra: {_listed(name, given)}" for name in unmatched.unexpected_keys]
    if problems:
        lines = [*problems, *(f"hint: {hint}" for hint in _hints(unmatched, given))]
        raise ValueError("\n  ".join([f"cannot load {source}; nothing was changed", *lines]))

    stored_names = ([name for name in names if name in given] for names in groups)
    found = {names[0]: given[names[0]] for names in stored_names if names}
    _assign(model, found, torch.get_default_device())
    return unmatched


def _assign(model: nn.Module, values: Mapping[str, Any], device: torch.device) -> None:
    """Copy in `values`, which are known to fit, and make every meta tensor real on `device`."""
    wanted = model.state_dict(keep_vars=True)
    held = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    tensors = {name: value for name, value in values.items() if id(wanted[name]) in held}
    pairs = [(wanted[name], value.detach()) for name, value in tensors.items()]
    pairs += _initialize_missing(model, {id(old) for old, _ in pairs}, device)

    own = {_memory(tensor) for tensor in wanted.values() if isinstance(tensor, Tensor)}
    pairs = [(old, new.clone() if _memory(new) in own else new) for old, new in pairs]
    with swappable(model):
        for old, new in pairs:
            place = device if old.is_meta else old.device
            fresh = {"copy": True, "memory_format": torch.contiguous_format} if old.is_meta else {}
            replace_contents(old, new.to(place, old.dtype, **fresh))
    for _, layer, name in declared_weights(model):
        layer._unallocated.discard(name)
    if computed := {name: value for name, value in values.items() if name not in tensors}:
        model.load_state_dict(computed, strict=False)  # extra state, and what hooks make


def tied_names(state: Mapping[str, Any]) -> list[list[str]]:
    """The names in a state dict, grouped by the tensor that they refer to."""
    groups: dict[Any, list[str]] = {}
    for name, value in state.items():
        groups.setdefault(id(value) if isinstance(value, Tensor) else name, []).append(name)
    return list(groups.values())


def require_built(model: nn.Module) -> None:
    for path, module in model.named_modules():
        where = path or type(module).__name__
        if isinstance(module, Layer) and not module._declared:
            raise ValueError(f"{where} has not seen an input yet; call rv.build first")
        if any(map(nn.parameter.is_lazy, module._parameters.values())):
            raise ValueError(f"{where} has lazy parameters; run it on data once first")


def _as_dict(weights: Any, source: str) -> dict[str, Any]:
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        fix = "; pass its state_dict()" if isinstance(weights, nn.Module) else ""
        raise ValueError(f"{source} must map names to tensors; got {type(weights).__name__}{fix}")
    return dict(weights)


def _unmatched(groups: list[list[str]], given: Mapping[str, Any]) -> Unmatched:
    wanted = set(chain(*groups))
    return Unmatched(
        [names[0] for names in groups if not any(name in given for name in names)],
        [name for name in given if name not in wanted],
    )


def _mismatches(
    names: list[str], wanted: Mapping[str, Any], given: Mapping[str, Any]
) -> Iterator[str]:
    """What is wrong with the values given for one tensor of the model."""
    old, first = wanted[names[0]], None
    for name in names if isinstance(old, Tensor) else ():
        if name not in given:
            continue
        new = given[name]
        if not isinstance(new, Tensor):
            yield f"not a tensor: {name} is of type {type(new).__name__}"
        elif new.is_meta or new.layout != torch.strided:
            yield f"no dense values: {name} is a {'meta' if new.is_meta else 'sparse'} tensor"
        elif new.shape != old.shape:
            flipped = old.shape in (new.shape[::-1], (*new.shape[1::-1], *new.shape[2:]))
            yield (
                f"wrong shape: {name} is {format_shape(new.shape)}, but the model's is "
                f"{format_shape(old.shape)}{'; it would fit transposed' if flipped else ''}"
            )
        elif dtype_kind(new) != dtype_kind(old):
            yield (
                f"wrong dtype: {name} is {format_dtype(new.dtype)}, "
                f"but the model's is {format_dtype(old.dtype)}"
            )
        elif (value := out_of_range(new, old.dtype)) is not None:
            yield (
                f"out of range: {name} holds {value}, which the model's "
                f"{format_dtype(old.dtype)} cannot; use a wider dtype, or clamp it with convert="
            )
        elif first is None:
            first = name
        elif not torch.allclose(new, given[first].to(new), rtol=0, atol=0, equal_nan=True):
            yield f"tied, but given different values: {first} and {name}"


def dtype_kind(tensor: Tensor) -> tuple[bool, bool]:
    """Whether it is floating, and whether complex. Weights are cast only where both agree."""
    return tensor.is_floating_point(), tensor.is_complex()


def out_of_range(tensor: Tensor, dtype: torch.dtype) -> float | None:
    """A finite value of `tensor` that would overflow or wrap around in `dtype`, if there is one."""
    if tensor.dtype == dtype:
        return None
    x: Any = tensor.detach()
    x = x if x.layout == torch.strided else x.to_sparse_coo().coalesce().values()
    x = x.full_tensor() if hasattr(x, "full_tensor") else x
    if not x.numel():
        return None
    if not (dtype.is_floating_point or dtype.is_complex):
        changed = x.long()[x.to(dtype).long() != x.long()]
        return changed[0].item() if len(changed) else None
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    x = x if x.is_floating_point() and x.itemsize > 1 else x.float()
    extreme: float = max((end.item() for end in x.nan_to_num(0, 0, 0).aminmax()), key=abs)
    limits = torch.finfo(dtype)
    # Up to half a unit in the last place past the largest value, a number rounds down to it.
    return extreme if abs(extreme) > limits.max * (1 + limits.eps / 4) else None


def _listed(name: str, state: Mapping[str, Any]) -> str:
    return f"{name} {format_shape(state[name].shape)}" if torch.is_tensor(state[name]) else name


def _hints(unmatched: Unmatched, given: Mapping[str, Any]) -> Iterator[str]:
    missing, extra = map(set, unmatched)
    for prefix, cause in _WRAPPERS.items():
        for names, others, whose in ((extra, missing, "stored"), (missing, extra, "model's")):
            if any(prefix in name and name.replace(prefix, "", 1) in others for name in names):
                yield (
                    f"the {whose} names have the prefix {prefix!r}, which {cause} adds; "
                    "rename the stored ones with convert="
                )
    for name in unmatched.unexpected_keys:
        if isinstance(given[name], Mapping) and not missing.isdisjoint(given[name]):
            yield f"the weights are under {name!r}; pass convert=lambda stored: stored[{name!r}]"


def _initialize_missing(
    model: nn.Module, loaded: set[int], device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Initial values for the meta tensors that are not being loaded."""
    declared = {id(getattr(m, name)): m._weights[name] for _, m, name in declared_weights(model)}
    seed, drawn = vars(model).get("seed") if isinstance(model, Layer) else None, []
    for path, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta and id(tensor) not in loaded:
            if id(tensor) not in declared:
                raise ValueError(
                    f"{path} is on the meta device and is not among the stored weights, so it "
                    "would have no values; make it real first, as rv.initialize(model) does"
                )
            drawn.append((tensor, draw(declared[id(tensor)], path, seed, device, tensor.dtype)))
    return drawn


def _memory(tensor: Tensor) -> int:
    """The address of a tensor's storage, to find given values that alias the model's own."""
    return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, nn.Parameter) else 0
