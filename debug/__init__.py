"""The watcher, experiments on values, summaries and diagrams."""

from .diagnosis.assertions import assert_causal, assert_independent
from .diagnosis.diagnose import diagnose
from .diagnosis.report import Diagnosis
from .diagrams.diagram import Diagram, diagram
from .summaries.summary import Summary, summary
from .watcher import Finding, Watcher, watch

__all__ = [
    "Diagnosis",
    "Diagram",
    "Finding",
    "Summary",
    "Watcher",
    "assert_causal",
    "assert_independent",
    "diagnose",
    "diagram",
    "summary",
    "watch",
]
