"""The decorator that enforces annotations."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .annotating import switch
from .compiling import constant, with_own_code
from .contracts import Contract

Target = TypeVar("Target")

# A wrapper finds its contract here, and not in its closure: torch.compile cannot read an object
# from the closure of a method whose instance was made inside the compiled code.
_contracts: dict[str, Callable[[], Any]] = {}
_serials = itertools.count()


def checked(target: Target) -> Target:
    """Check the arguments and the result of each call against their annotations.

    An axis name means one size throughout a call. Annotations with no `Shape` in them are checked
    as typeguard does. On a class, this checks each method, and a dataclass's fields.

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
    return cast(Target, _checked(target))


def _checked(target: Any) -> Any:
    if isinstance(target, type):
        return _checked_class(target)
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_checked(target.__func__))
    if isinstance(target, property):
        parts = [part and _checked(part) for part in (target.fget, target.fset, target.fdel)]
        return property(parts[0], parts[1], parts[2], target.__doc__)
    if not inspect.isroutine(target) or not hasattr(target, "__annotations__"):
        raise TypeError(
            f"checked decorates a Python function or a class, not {type(target).__name__}"
        )
    wrap = _coroutine if inspect.iscoroutinefunction(target) else _function
    return wrap(target, Contract(target))


def _function(function: Callable[..., Any], contract: Contract) -> Any:
    serial = str(next(_serials))  # the compiler would make an integer symbolic
    _contracts[serial] = weakref.ref(contract)
    weakref.finalize(contract, _contracts.pop, serial).atexit = False

    def call(*args: Any, **kwargs: Any) -> Any:
        if not switch.on:
            return function(*args, **kwargs)
        contract = _contracts[serial]()
        if is_dynamo_compiling():
            _resolve(serial)
            admission = contract.check_arguments(args, kwargs)
            result = function(*args, **kwargs)
            contract.check_result(admission, args, result)
            return result
        admission = contract.admit(args, kwargs)
        result = function(*args, **kwargs)
        contract.release(admission, args, result)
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
        admission = contract.admit(args, kwargs)
        result = await function(*args, **kwargs)
        contract.release(admission, args, result)
        return result

    return call


def _checked_class(cls: type) -> type:
    members = dict(vars(cls))
    if "__dataclass_fields__" in members:
        members.pop("__init__", None)
        _check_fields(cls)
    elif "__init__" not in members and inspect.get_annotations(cls):
        raise TypeError(
            f"{cls.__name__} declares fields but is not a dataclass; "
            "put @rv.checked above @dataclass"
        )
    for name, member in members.items():
        function = member.fget if isinstance(member, property) else member
        function = getattr(function, "__func__", function)
        is_own = inspect.isfunction(function) and function.__module__ == cls.__module__
        if is_own and not hasattr(function, "_contract") and not name.startswith("__annotate"):
            setattr(cls, name, _checked(member) if function.__annotations__ else member)
    return cls


def _check_fields(cls: Any) -> None:
    """Check the fields once `__init__` has returned, and so after `__post_init__`."""
    initialize, names = cls.__init__, [field.name for field in dataclasses.fields(cls)]
    check = _function(lambda self, /, **fields: None, Contract(cls))

    def __init__(self: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        check(self, **{name: getattr(self, name) for name in names if hasattr(self, name)})

    cls.__init__ = functools.wraps(initialize)(with_own_code(__init__, "__init__"))
