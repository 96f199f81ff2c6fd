"""The watcher, checks on values, summaries and diagrams."""

from .drawing import diagram
from .leaks import assert_causal, assert_independent
from .summarizing import summary
from .watcher import Finding, Watcher, watch

__all__ = [
    "Finding",
    "Watcher",
    "assert_causal",
    "assert_independent",
    "diagram",
    "summary",
    "watch",
]
