"""The decorator that enforces annotations."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from ..compiler import constant, with_own_code
from ..signatures import annotations_of
from .annotation import switch
from .contracts import Contract

Target = TypeVar("Target")

# A wrapper finds its contract here, and not in its closure: torch.compile cannot read an object
# from the closure of a method whose instance was made inside the compiled code.
_contracts: dict[str, Callable[[], Any]] = {}
_serials = itertools.count()

_CACHED: Any = type(functools.cache(len))


def checked(target: Target) -> Target:
    """Check the arguments and the result of each call against their annotations.

    Shapes are written with `Shape`, or as jaxtyping's `Float[Tensor, "b t"]`. An axis name means
    one size throughout a call, in both. Annotations with no shape in them are checked as typeguard
    does. On a class, this checks each method and property, and a dataclass's fields.

    Raises:
        ShapeError: From the call, for a wrong shape or dtype.
        typeguard.TypeCheckError: From the call, for a wrong type.

    Examples:
        >>> from typing import Annotated
        >>> Vector = Annotated[torch.Tensor, rv.Shape("n")]
        >>> @rv.checked
        ... def dot(a: Vector, b: Vector) -> Annotated[torch.Tensor, rv.Shape("")]:
        ...     return a @ b
        >>> dot(torch.ones(3), torch.ones(4))
        Traceback (most recent call last):
        ShapeError: dot: b has shape (4,), expected (n,): axis 0 is 4, but n is 3 in a
    """
    if isinstance(target, type):
        return cast(Target, _checked_class(target))
    return cast(Target, _with_functions(target, _checked))


def _checked(function: Any, owner: type | None = None) -> Any:
    if not inspect.isroutine(function) or not _is_python(function):
        raise TypeError(
            f"checked decorates a Python function or a class, not {type(function).__name__}"
        )
    wrap = _coroutine if inspect.iscoroutinefunction(function) else _function
    return wrap(function, Contract(function, owner))


def _is_python(routine: Any) -> bool:
    # Asking for `__annotations__` would evaluate them on Python 3.14.
    return hasattr(routine, "__annotate__") or hasattr(routine, "__annotations__")


def _with_functions(member: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to a function, or to those inside a decorator of the standard library."""
    if isinstance(member, property):
        for part, setter in (("fget", "getter"), ("fset", "setter"), ("fdel", "deleter")):
            if (old := getattr(member, part)) and (new := _with_functions(old, change)) is not old:
                member = getattr(member, setter)(new)
    elif isinstance(member, staticmethod | classmethod):
        member = type(member)(_with_functions(member.__func__, change))
    elif isinstance(member, functools.cached_property):
        member = copy.copy(member)
        member.func = _with_functions(member.func, change)
    elif isinstance(member, functools.partialmethod):
        member = type(member)(_with_functions(member.func, change), *member.args, **member.keywords)
    elif isinstance(member, functools.singledispatchmethod):
        for kind, function in list(member.dispatcher.registry.items()):
            member.register(kind, _with_functions(function, change))
    elif isinstance(member, _CACHED):
        member = functools.lru_cache(**member.cache_parameters())(change(member.__wrapped__))
    else:
        member = change(member)
    return member


def _function(function: Callable[..., Any], contract: Contract) -> Any:
    serial = str(next(_serials))  # torch.compile would make an integer symbolic
    _contracts[serial] = weakref.ref(contract)
    weakref.finalize(contract, _contracts.pop, serial).atexit = False

    def call(*args: Any, **kwargs: Any) -> Any:
        if not switch.on:
            return function(*args, **kwargs)
        contract = _contracts[serial]()
        if is_dynamo_compiling():
            _resolve(serial)
            passed = contract.check_arguments(args, kwargs)
            result = function(*args, **kwargs)
            contract.check_result(passed, args, kwargs, result)
            return result
        passed = contract.check_arguments_cached(args, kwargs)
        result = function(*args, **kwargs)
        contract.check_result_cached(passed, args, kwargs, result)
        return result

    wrapper = functools.wraps(function)(with_own_code(call, function.__name__))
    vars(wrapper)["_contract"] = contract
    return wrapper


@constant
def _resolve(serial: str) -> None:
    _contracts[serial]().resolve()


def _coroutine(function: Callable[..., Any], contract: Contract) -> Any:
    @functools.wraps(function)
    async def call(*args: Any, **kwargs: Any) -> Any:
        if not switch.on:
            return await function(*args, **kwargs)
        passed = contract.check_arguments_cached(args, kwargs)
        result = await function(*args, **kwargs)
        contract.check_result_cached(passed, args, kwargs, result)
        return result

    return call


def _checked_class(cls: type) -> type:
    members = dict(vars(cls))
    if "__dataclass_fields__" in members:
        members.pop("__init__", None)
        _check_fields(cls)
    elif "__init__" not in members and annotations_of(cls):
        raise TypeError(
            f"{cls.__name__} declares fields but is not a dataclass; "
            "put @rv.checked above @dataclass"
        )

    def check_if_own(function: Any) -> Any:
        is_own = inspect.isfunction(function) and function.__module__ == cls.__module__
        if not is_own or hasattr(function, "_contract"):
            return function
        annotated = getattr(function, "__annotate__", None) or function.__annotations__
        return _checked(function, cls) if annotated else function

    for name, member in members.items():
        changed = member if name.startswith("__annotate") else _with_functions(member, check_if_own)
        if changed is not member:
            setattr(cls, name, changed)
    return cls


def _check_fields(cls: Any) -> None:
    """Check the fields once `__init__` has returned, and so after `__post_init__`."""
    initialize, names = cls.__init__, [field.name for field in dataclasses.fields(cls)]
    check = _function(lambda self, /, **fields: None, Contract(cls))

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        check(self, **{name: getattr(self, name) for name in names if hasattr(self, name)})

    cls.__init__ = functools.wraps(initialize)(with_own_code(__init__, "__init__"))
