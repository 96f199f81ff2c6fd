"""The module that holds a converted model's layers and weights at their old paths."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from ...shapes.callsite import is_library
from ...shapes.errors import printable

_NOT_CALLED = "its calls are steps of the converted model"
_USE_CUT = "To get its output, use rv.cut(model, after=path)"


class Container(nn.Module):
    """Stands in for a torch module whose `forward` became steps. Index it as you did that module.

    Args:
        class_name: The class of that module, which `repr` shows.
    """

    def __init__(self, class_name: str = "Container") -> None:
        super().__init__()
        self._class_name = class_name

    def _get_name(self) -> str:
        return printable(self._class_name)

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"this {self._get_name()} cannot be called: {_NOT_CALLED}. {_USE_CUT}.")

    def register_forward_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_hook()
        return super().register_forward_hook(*args, **kwargs)

    def register_forward_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._warn_of_hook()
        return super().register_forward_pre_hook(*args, **kwargs)

    def _warn_of_hook(self) -> None:
        if not is_library(sys._getframe(2)):
            message = f"a hook on this {self._get_name()} will not run: {_NOT_CALLED}. {_USE_CUT}."
            warnings.warn(message, stacklevel=3)

    def _items(self) -> dict[str, Any]:
        # A converted `Sequential` may have gained named layers, which are not among its items.
        numbered = {key: module for key, module in self._modules.items() if key.isdigit()}
        is_list = self._get_name() != "ModuleDict" and numbered
        return numbered if is_list else self._modules or self._parameters

    def __getitem__(self, key: int | slice | str) -> Any:
        items = self._items()
        if isinstance(key, str):
            return items[key]
        return items[str(key)] if str(key) in items else list(items.values())[key]

    def __iter__(self) -> Iterator[Any]:
        is_dict = self._get_name() in ("ModuleDict", "ParameterDict")
        return iter(self._items() if is_dict else self._items().values())

    def __len__(self) -> int:
        return len(self._items())


# What a model gains if its layers are numbered, as those of a converted `nn.Sequential` are.
INDEXING = {
    name: vars(Container)[name] for name in ("_items", "__getitem__", "__iter__", "__len__")
}


def containers_in(root: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`root` and the containers below it, with their paths. It does not look inside layers."""
    yield path, root
    for key, child in root._modules.items():
        if isinstance(child, Container):
            yield from containers_in(child, f"{path}.{key}".lstrip("."))
