"""Shape rules for torch's common operations. Any other is traced with fake tensors."""

from . import creating, indexing, multiplying, pointwise, reducing, reshaping
from .pointwise import ignores_layout
from .table import rule_for

__all__ = [
    "creating",
    "ignores_layout",
    "indexing",
    "multiplying",
    "pointwise",
    "reducing",
    "reshaping",
    "rule_for",
]
