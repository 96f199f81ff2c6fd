"""The watcher, experiments on values, summaries and diagrams."""

from .diagnosis.assertions import assert_causal, assert_independent
from .diagnosis.diagnose import diagnose
from .diagnosis.report import Diagnosis
from .diagrams.diagram import Diagram, diagram
from .summaries.summary import Summary, summary
from .watcher import Finding, Watcher, watch
from .watcher.explain import AxisOrigin, Explanation, explain

__all__ = [
    "AxisOrigin",
    "Diagnosis",
    "Diagram",
    "Explanation",
    "Finding",
    "Summary",
    "Watcher",
    "assert_causal",
    "assert_independent",
    "diagnose",
    "diagram",
    "explain",
    "summary",
    "watch",
]
