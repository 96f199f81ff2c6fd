"""Every fast path. A model that runs eagerly gets its steps from here, and nothing is exported."""

from ..graph.model import Model
from . import composites, convolution, dense, elementwise, fused, normalization  # noqa: F401
from .plan import run_chain, steps_for

__all__: list[str] = []

Model._steps_for = staticmethod(steps_for)
Model._run_chain = staticmethod(run_chain)
