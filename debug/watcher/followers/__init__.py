"""Works out which axis is which in a call's results. Nothing here judges whether that is right."""

from . import elementwise, indexing, layers, reductions, reshape  # noqa: F401
from .signature import follow

__all__ = ["follow"]
