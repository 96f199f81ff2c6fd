"""What the watcher reports. Every file here is imported, and subscribes its checks."""

import importlib
import pkgutil

from ..findings import RULES

__all__ = ["RULES"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
