"""The watcher, checks on values, summaries and diagrams."""

from .diagrams.diagram import Diagram, diagram
from .leaks.assertions import assert_causal, assert_independent
from .summaries.summary import Summary, summary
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
