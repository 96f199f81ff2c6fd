"""Every fast path. A model that runs eagerly gets its steps from here, and nothing is exported."""

from ..graph.model import Model
from . import (  # noqa: F401
    composites,
    convolution,
    dense,
    elementwise,
    fused,
    normalization,
    pooling,
)
from .plan import run_chain, steps_for

__all__: list[str] = []

Model._steps_for = staticmethod(steps_for)
Model._run_chain = staticmethod(run_chain)
