"""Finds shape mistakes in running PyTorch code.

`tracker` sees each torch call and hands it to its family in an `ops_*` file, which works out the
identity of the result's axes and consults the `rule_*` files. `failures` explains a call that
raised, and `findings` decides what is said. Only `context` and `findings` load with the package.
"""

from .context import Watcher, watch
from .findings import Finding

__all__ = ["Finding", "Watcher", "watch"]
