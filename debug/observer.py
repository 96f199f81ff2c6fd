"""Reports to a callback each torch function, or each submodule, that this thread calls."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..shapes.torch_internals import remove_function_mode


class TorchCall(NamedTuple):
    """A call that is about to be made from `frame`."""

    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    frame: FrameType


# Called before each torch call. If it returns a function, that gets the call's result and error.
Listener: TypeAlias = Callable[[TorchCall], Callable[[Any, Exception | None], Any] | None]


class Observer(TorchFunctionMode):
    """The torch function mode behind the watcher, summaries and `fit`'s first-batch checks."""

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def __exit__(self, *exception: Any) -> None:
        remove_function_mode(self)  # a fixture or a notebook's cell may leave its own mode open

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        done = self.listener(TorchCall(func, args, kwargs, sys._getframe(1)))
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if done:
                done(None, error)
            # The traceback should end at the user's line, as it does unobserved.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if done:
            done(result, None)
        return result


@contextmanager
def submodule_calls(
    root: nn.Module, enter: Callable[[nn.Module, Any], Any], leave: Callable[[Any], Any]
) -> Iterator[None]:
    """Call `enter(module, (args, kwargs))` before each submodule runs, and `leave(result)` after.

    After an error the result is None.
    """
    thread = threading.get_ident()

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        if threading.get_ident() == thread:
            enter(module, (args, kwargs))

    def after(module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == thread:
            leave(result)

    with ExitStack() as hooks:
        for module in list(root.modules())[1:]:
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                first = module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                hooks.enter_context(first)
                hooks.enter_context(module.register_forward_hook(after, always_call=True))
        yield
