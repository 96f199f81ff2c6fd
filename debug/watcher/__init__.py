"""Finds shape mistakes in running PyTorch code.

For each torch call, `tracker` has `followers` work out which axis is which in the result, then runs
the `checks` that subscribe to that operator. `failures` explains a call that raised, and `findings`
filters and prints. Only `context` and `findings` load with the package.
"""

from .context import Watcher, watch
from .findings import Finding

__all__ = ["Finding", "Watcher", "watch"]
