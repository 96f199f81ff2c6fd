"""One entry for each torch operator: its aliases, its arguments, what it does to axes, its cost.

Composing reads the entries for sizes, the watcher for which axis is which, and summaries for costs.
"""

from . import creation, elementwise, indexing, layers, products, reductions, reshaping  # noqa: F401

__all__: list[str] = []
