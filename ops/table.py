"""The table of operators, and how a function finds its entry."""

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from ..functional.trees.leaves import tensors_in
from ..shapes.compiler import Function
from ..shapes.errors import unknown_name
from ..shapes.torch_internals import OPERATOR_MODULES
from .signature import Removal

_MODULES = {*OPERATOR_MODULES, "torch.nn.init", "_operator"}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "self": "input", "x": "input", "tensor": "input"}
_ARITHMETIC = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_REFLECTED = {f"__{side}{name}__": name for name in _ARITHMETIC.split() for side in "ri"}


@dataclass(frozen=True)
class Operator:
    """One operator, whether it is called as a function, a method or a Python operator.

    Attributes:
        family: The name of its rule, which the watcher uses for all operators that share it.
        rule: Takes the arguments that it names, and `operands` for all the tensors. It raises
            `ShapeError`, or returns a `Signature`, a `Spec`, or None for a form that it leaves out.
        parameters: In torch's order. One that starts with `*` takes the rest.
        dtype: The result's dtype, unless the rule returns a `Spec`. `"same"` is the first tensor's,
            `"asked"` is what torch gives for tensors of one element, and `"promoted"` is the widest
            of floating operands. With None, composing skips the rule and uses fake tensors.
        removal: How the axes that the result lacks were removed, such as by a sum.
        cost: Counts multiply-adds. It takes its arguments as `rule` does, and also `output`.
        with_tensor: The operator that this one becomes if its second argument is a tensor.
        alone: The operator that this one becomes if it is given only one argument.
    """

    name: str
    family: str
    rule: Callable[..., Any]
    parameters: tuple[str, ...]
    defaults: Mapping[str, Any]
    keywords: Mapping[str, str]
    dtype: Literal["same", "asked", "promoted"] | torch.dtype | None = None
    removal: Removal | None = None
    cost: Callable[..., Any] | None = None
    with_tensor: str | None = None
    alone: str | None = None

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name. `view(2, 3)` and `view((2, 3))` give the same."""
        bound = {**self.defaults, "operands": tensors_in(args, {**kwargs, "out": None})}
        for position, (name, value) in enumerate(zip(self.parameters, args, strict=False)):
            if name[0] == "*":
                bound[name[1:]] = value if isinstance(value, tuple | list) else args[position:]
                break
            bound[name] = value
        return bound | {self.keywords.get(k, k): v for k, v in kwargs.items() if v is not None}

    def knows(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the entry lists all of a call's arguments. One that lists none takes any."""
        if not self.parameters:
            return True
        fits = len(args) <= len(self.parameters) or any(p[0] == "*" for p in self.parameters)
        return fits and all(key in self.keywords or v is None for key, v in kwargs.items())


OPERATORS: dict[Any, Operator] = {}  # by every alias, and Ranvier's own by their function


def operators(names: Any, parameters: str = "", **options: Any) -> Callable[[Function], Function]:
    """Make a function the rule of some operators. `options` are the attributes of `Operator`.

    Args:
        names: Separated by spaces, with `|` before an alias. Or a list of Ranvier's functions.
        parameters: Likewise, with `=` before a default that is not the rule's own.
    """
    order: list[str] = []
    defaults: dict[str, Any] = {}
    keywords: dict[str, str] = {}
    for parameter in parameters.split():
        spellings, _, default = parameter.partition("=")
        order.append(spellings.partition("|")[0])
        name = order[-1].lstrip("*")
        keywords = dict.fromkeys(spellings.lstrip("*").split("|"), name) | keywords
        defaults |= {name: ast.literal_eval(default)} if default else {}
    keywords = {old: new for old, new in _KEYWORDS.items() if new in keywords} | keywords

    def register(rule: Function) -> Function:
        entry = Operator("", rule.__name__, rule, tuple(order), defaults, keywords, **options)
        for each in names.split() if isinstance(names, str) else names:
            aliases = each.split("|") if isinstance(each, str) else [each]
            if not OPERATORS.keys().isdisjoint(aliases):
                raise ValueError(f"{aliases[0]} has an entry already")
            name = getattr(aliases[0], "__name__", aliases[0])
            OPERATORS.update(dict.fromkeys(aliases, replace(entry, name=name)))
        return rule

    return register


def operator_for(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operator | None:
    """The entry for a call. Another library's `add` is not torch's, and has none."""
    entry = OPERATORS.get(_key(function)) if getattr(function, "__hash__", None) else None
    if entry and entry.with_tensor and tensors_in(args[1:2], kwargs.get("other")):
        return OPERATORS[entry.with_tensor]
    if entry and entry.alone and len(args) + len(kwargs) == 1:
        return OPERATORS[entry.alone]
    return entry


def named(names: str) -> set[str]:
    """The operators that these names stand for. A family's name stands for all of its members."""
    found = set()
    for name in names.split():
        members = {entry.name for entry in OPERATORS.values() if entry.family == name}
        if not members and name not in OPERATORS:
            raise unknown_name("operator", name, [key for key in OPERATORS if isinstance(key, str)])
        found |= members or {OPERATORS[name].name}
    return found


def call(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a rule or a cost with the `arguments` that it names. None if one is missing."""
    names, required = _parameters(function)
    if not required <= arguments.keys():
        return None
    return function(**{name: arguments[name] for name in names if name in arguments})


def multiply_adds(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Any:
    """The cost of one call, on tensors, fake tensors or symbols. Most operators cost nothing."""
    entry = operator_for(function, args, kwargs)
    if entry is None or entry.cost is None or not (outputs := tensors_in(result)):
        return 0
    arguments = {**entry.bind(args, kwargs), "output": outputs[0]}
    if "signature" in _parameters(entry.cost)[0]:
        arguments["signature"] = call(entry.rule, arguments)
    cost = call(entry.cost, arguments)
    return 0 if cost is None else cost


def operation_name(function: Any) -> str:
    """`add`, for `torch.add`, `Tensor.__add__` and `operator.add` alike."""
    name: str = getattr(function, "__name__", type(function).__name__)
    return name.strip("_") if name.startswith("__") or name in ("and_", "or_") else name


@functools.lru_cache(maxsize=4096)
def plain_name(function: Any) -> str:
    """`add`, also for `add_` and `__radd__`, and `T` for reading that attribute."""
    name: str = getattr(_owner(function), "__name__", "operation")
    return re.sub("^(special|linalg|fft)_", "", _REFLECTED.get(name, name).strip("_"))


def is_torchs(function: Any) -> bool:
    owner = _owner(function)
    return getattr(getattr(owner, "__objclass__", owner), "__module__", None) in _MODULES


def _owner(function: Any) -> Any:
    return function.__self__ if getattr(function, "__name__", "") == "__get__" else function


@functools.lru_cache(maxsize=4096)
def _key(function: Any) -> Any:
    return plain_name(function) if is_torchs(function) else function


@functools.cache
def _parameters(function: Any) -> tuple[tuple[str, ...], set[str]]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return names, set(names[: len(names) - len(function.__defaults__ or ())])
