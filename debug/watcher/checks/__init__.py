"""What the watcher reports. Every file here is imported, and subscribes its checks."""

import importlib
import pkgutil

from ..findings import RULES
from .subscriptions import checks_for

__all__ = ["RULES", "checks_for"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
