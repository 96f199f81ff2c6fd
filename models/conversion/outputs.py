"""What a loaded model returns where the module that it came from returned a mapping of its own."""

from collections import OrderedDict
from typing import Any


class Outputs(OrderedDict[Any, Any]):
    """An ordered dict whose items can also be read as attributes, or by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no output {name!r}, only {', '.join(map(str, self))}")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int):
            raise KeyError(key)
        return list(self.values())[key]
