"""Remembers the line that gave each new parameter its sizes."""

from __future__ import annotations

import sys
import weakref
from types import FrameType

from torch import Tensor, nn

from ...shapes.callsite import Site
from .axes import Event
from .stack import is_library, outward, variables


class Constructors:
    """Holds no parameter, not even weakly, since `swap_tensors` would refuse it."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[nn.Module], str, Site]] = {}

    def registered(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        """A hook for `register_module_parameter_registration_hook`."""
        if parameter is None or nn.parameter.is_lazy(parameter) or self.find(parameter):
            return
        frames = (each for each in outward(sys._getframe()) if not is_library(each))
        if frame := next((f for f in frames if not _passes_sizes_on(f, module, parameter)), None):
            key, entries = id(parameter), self._entries
            owner = weakref.ref(module, lambda _: entries.pop(key, None))
            entries[key] = owner, name, Site(frame.f_code.co_filename, frame.f_lineno)

    def find(self, parameter: Tensor) -> Event | None:
        """The construction of a parameter's module, if that was seen."""
        if entry := self._entries.get(id(parameter)):
            module, name, place = entry[0](), *entry[1:]
            if module is not None and module._parameters.get(name) is parameter:
                return Event(type(module).__name__, place, None, tuple(parameter.shape))
        return None


def _passes_sizes_on(frame: FrameType, module: nn.Module, parameter: Tensor) -> bool:
    """Whether `frame` is the module's own constructor, and was given a size of the parameter."""
    code = frame.f_code
    if code.co_name != "__init__":
        return False
    given = [variables(frame).get(name) for name in code.co_varnames[: code.co_argcount]]
    sizes = {value for value in given if type(value) is int}
    return bool(given) and given[0] is module and not sizes.isdisjoint(parameter.shape)
