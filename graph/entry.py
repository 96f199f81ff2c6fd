"""Matches the arguments of a model's call to its inputs, and checks their shapes and dtypes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch

from ..functional.trees.containers import deep_flatten, deep_merge, deep_new
from ..functional.trees.leaves import leaves_of
from ..functional.trees.nodes import format_path
from ..shapes.callsite import Site
from ..shapes.dims import evaluate, names_in
from ..shapes.dtypes import has_dtype
from ..shapes.errors import unknown_name
from ..shapes.matching import Sizes, match
from ..shapes.messages import explain, wrong_dtype
from ..shapes.patterns import Pattern
from ..shapes.requirements import Requirement, collecting, note
from ..shapes.spec import Spec
from .errors.requirements import unmet, wrong_size_hint
from .inputs import Input
from .symbol import Symbol


@dataclass(frozen=True)
class Port:
    """The description of one `Input`. A tensor `default` is stored as the name of its buffer."""

    name: str | None
    label: str
    pattern: Pattern
    spec: Spec
    site: Site
    is_optional: bool
    default: Any
    follows_model: bool  # its dtype is the model's, and changes with `model.to(dtype)`


class Entry:
    """A model's inputs. `inputs` is the user's container, with indices into `ports` as leaves."""

    def __init__(
        self, inputs: Any, requirements: Sequence[Requirement], dtype: torch.dtype
    ) -> None:
        leaves = deep_flatten(inputs)[0]
        indices = iter(range(len(leaves)))
        self.inputs = deep_new(inputs, lambda _: next(indices))
        self.arguments = tuple(self.inputs) if isinstance(inputs, list | tuple) else (self.inputs,)
        self.is_flat = all(isinstance(argument, int) for argument in self.arguments)
        self.ports = tuple(_port(x, path, i, dtype) for i, (path, x) in enumerate(leaves.items()))
        self.requirements = tuple(requirements)

        self.keywords: dict[str, Any] = dict(self.arguments[0]) if isinstance(inputs, dict) else {}
        for index, port in enumerate(self.ports):
            if port.name is not None and self.keywords.setdefault(port.name, index) != index:
                raise ValueError(f"two inputs are named {port.name!r}")
        try:
            with collecting():
                match([p.spec.shape for p in self.ports], [p.pattern for p in self.ports], {})
        except ValueError as error:
            raise ValueError(f"the inputs' shapes must give every named size: {error}") from None

    def signature(self) -> Signature | None:
        """The signature of `forward` for tools such as `torch.export`, or None if there is none."""
        either, empty = Parameter.POSITIONAL_OR_KEYWORD, Parameter.empty
        wanted: list[tuple[Any, Any, Any]] = [("self", either, empty)]
        if self.is_flat:
            for index, port in enumerate(self.ports):
                optional = all(later.is_optional for later in self.ports[index:])
                wanted.append((port.name or f"input_{index}", either, None if optional else empty))
        elif isinstance(self.inputs, dict):
            wanted.append(("inputs", either, None))
            wanted += [(key, Parameter.KEYWORD_ONLY, None) for key in self.keywords]
        else:
            return None
        try:
            return Signature([Parameter(name, kind, default=given) for name, kind, given in wanted])
        except (TypeError, ValueError):
            return None

    def gather(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """One value for each port, with None for an input that was left out."""
        if self.is_flat and not kwargs and len(args) == len(self.ports):
            return args
        if len(args) > len(self.arguments):
            fix = "; pass them as a dict or by keyword" * isinstance(self.inputs, dict)
            raise TypeError(f"the model takes {self._listed()}, but was given {len(args)}{fix}")
        found: dict[int, Any] = {}
        for index, value in enumerate(args):
            self._place(self.arguments[index], value, found)
        for key, value in kwargs.items():
            if key not in self.keywords:
                if key == "training":
                    raise TypeError("no input is named 'training'; call .train() or .eval() first")
                if not self.keywords:
                    raise TypeError(f"no input is named {key!r}; name one with rv.Input(name=...)")
                raise TypeError(str(unknown_name("input", key, self.keywords)))
            self._place(self.keywords[key], value, found)
        return [found.get(index) for index in range(len(self.ports))]

    def _place(self, template: Any, value: Any, found: dict[int, Any]) -> None:
        if isinstance(template, int):
            if template in found:
                raise TypeError(f"{self.ports[template].label} was given twice")
            found[template] = value
        elif isinstance(template, dict) and isinstance(value, Mapping):
            for key, item in value.items():
                if key not in template:
                    raise TypeError(str(unknown_name("input", key, map(str, template))))
                self._place(template[key], item, found)
        elif isinstance(template, (tuple, list)) and isinstance(value, (tuple, list)):
            if len(template) != len(value):
                raise TypeError(f"expected a sequence of {len(template)} inputs, got {len(value)}")
            for part, item in zip(template, value, strict=True):
                self._place(part, item, found)
        elif value is not None:
            deep_merge(template, value, lambda index, item: self._place(index, item, found))

    def check(self, values: Sequence[Any], dtype: torch.dtype) -> Sizes:
        """Check tensors or symbols against the ports and requirements. Returns the named sizes."""
        given = [(port, values[i]) for i, port in enumerate(self.ports) if values[i] is not None]
        for index, port in enumerate(self.ports):
            _check_type(port, values[index], self)
        shapes, patterns = [x.shape for _, x in given], [port.pattern for port, _ in given]
        sizes: Sizes = {} if len(given) == len(values) else self._empty_axes(values)
        mismatch = match(shapes, patterns, sizes)
        if mismatch is not None:
            error = explain(mismatch, [port.label for port, _ in given], shapes, patterns, sizes)
            port, x = given[mismatch.item]
            if mismatch.axis is not None:
                error.blame = [(x, mismatch.axis)]
            error.hint = error.hint or wrong_size_hint(mismatch, port.site)
            raise error
        for port, x in given:
            _check_dtype(port, x, dtype)
        requirements = self.requirements
        if len(given) < len(values):
            # Skip the requirements on the axes of an omitted input whose default is None.
            for index, port in enumerate(self.ports):
                if values[index] is None and port.default is not None:
                    _empty_unless_bound(port, sizes)
            requirements = tuple([r for r in requirements if all(n in sizes for n in r.names)])
            for port in self.ports:
                _empty_unless_bound(port, sizes)

        is_nested = any(isinstance(x, Spec) for _, x in given)
        for requirement in requirements:
            if not (_restate(requirement, sizes) if is_nested else requirement.holds(sizes)):
                raise unmet(requirement, requirements, sizes, given)
        return sizes

    def _empty_axes(self, values: Sequence[Any]) -> Sizes:
        """Size 0 for each axis that only omitted inputs have, so that no formula sets it."""
        given, omitted = set(), []
        for index, port in enumerate(self.ports):
            names = [axis.name for axis in port.pattern.axes if axis.size is None]
            if values[index] is not None:
                given.update(names)
            elif port.default is not None:
                omitted += names
        return {str(name): 0 for name in omitted if name not in given}

    def _listed(self) -> str:
        ports = ", ".join(f"{port.label} {port.pattern}" for port in self.ports)
        return f"{len(self.arguments)} ({ports})"


def inputs_in(inputs: Any) -> list[Input]:
    """The leaves of a model's `inputs`, which must be distinct `Input`s."""
    leaves = list(deep_flatten(inputs)[0].values())
    if not leaves:
        raise ValueError("a model needs at least one input")
    for leaf in leaves:
        if not isinstance(leaf, Input):
            found = (
                f"the result of a call at {leaf.node.site}"
                if isinstance(leaf, Symbol)
                else repr(leaf)
            )
            raise TypeError(f"a model's inputs are made by rv.Input; got {found}")
    for x, count in Counter(x.node for x in leaves).items():
        if count > 1:
            raise ValueError(f"the input made at {x.site} is listed twice")
    return leaves


def default_value(port: Port, sizes: Sizes, model: Any, device: Any, dtype: torch.dtype) -> Any:
    """The value of an optional input that was left out."""
    if port.default is None:
        return None
    shape = [evaluate(size, sizes) for size in port.spec.shape]
    dtype = dtype if port.follows_model else port.spec.dtype
    if isinstance(port.default, str):
        return model._buffers[port.default].to(dtype, copy=True).expand(shape)
    return torch.full(shape, port.default, dtype=dtype, device=device)


def _empty_unless_bound(port: Port, sizes: Sizes) -> None:
    for name in sorted(names_in(port.spec.shape)):
        sizes.setdefault(name, 0)


def _restate(requirement: Requirement, sizes: Sizes) -> bool:
    """Pass a nested model's requirement on to the outer model, in that model's axis names."""
    with collecting() as restated:
        holds = requirement.holds(sizes)
    for needed in restated:
        note(needed.of(requirement.needed_by))
    return holds


def _port(x: Input, path: tuple[Any, ...], index: int, dtype: torch.dtype) -> Port:
    name = x.name or (format_path(path) if path else "")
    default = f"default_{index}" if isinstance(x.default, torch.Tensor) else x.default
    return Port(
        x.name,
        f"input {name}" if name else "the input",
        x.pattern,
        Spec(x.shape, x.dtype),
        x.node.site,
        is_optional=x.default is not ...,
        default=None if default is ... else default,
        follows_model=x.dtype in (dtype, torch.get_default_dtype()),
    )


def _check_type(port: Port, value: Any, entry: Entry) -> None:
    if value is None:
        if not port.is_optional:
            raise TypeError(f"{port.label} is missing; the model takes {entry._listed()}")
    elif not isinstance(value, (torch.Tensor, Spec)):
        fix = "convert it with torch.as_tensor"
        if len(entry.ports) > 1 and any(map(torch.is_tensor, leaves_of(value))):
            fix = f"unpack the inputs with {'**' if isinstance(value, dict) else '*'}"
        raise TypeError(f"{port.label} must be a tensor, not {type(value).__name__}; {fix}")


def _check_dtype(port: Port, x: Any, dtype: torch.dtype) -> None:
    if not port.follows_model:
        if not has_dtype(x.dtype, str(port.pattern.dtype)):
            raise wrong_dtype(port.label, x.dtype, port.pattern.dtype)
    elif x.dtype != dtype and not _is_compatible_float(x) and not _is_as_declared(port, x):
        error = wrong_dtype(port.label, x.dtype, dtype)
        if x.dtype.is_floating_point:
            error.hint = f"{error.hint}, or convert the model with .to({x.dtype})"
        raise error


def _is_as_declared(port: Port, x: Any) -> bool:
    """An input declared as `float32`, such as a timestep, may stay so in any model."""
    return port.pattern.dtype != "float" and x.dtype == port.spec.dtype


def _is_compatible_float(x: Any) -> bool:
    """True for a symbol of any floating dtype, and for the dtypes that autocast accepts."""
    if isinstance(x, Spec):
        return x.dtype.is_floating_point
    kind = x.device.type
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return False
    return x.dtype in (torch.get_autocast_dtype(kind), torch.float32)
