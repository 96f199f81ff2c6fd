"""The watcher, checks on values, summaries and diagrams."""

from .drawing import Diagram, diagram
from .leaks import assert_causal, assert_independent
from .summarizing import Summary, summary
from .watcher import Finding, Watcher, watch

__all__ = [
    "Diagram",
    "Finding",
    "Summary",
    "Watcher",
    "assert_causal",
    "assert_independent",
    "diagram",
    "summary",
    "watch",
]
