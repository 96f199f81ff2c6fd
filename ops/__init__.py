"""One entry for each torch operator: its aliases, its arguments, what it does to axes, its cost.

Composing reads the entries for sizes, the watcher for which axis is which, and summaries for costs.
"""

from . import (  # noqa: F401
    creation,
    elementwise,
    indexing,
    layers,
    products,
    reductions,
    reshaping,
    selection,
)

__all__: list[str] = []
