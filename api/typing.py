"""Types for annotating your own code, such as a function that passes an activation's name on."""

from .functional.activations import ActivationLike, ActivationName
from .initializers.lookup import InitializerLike, InitializerName
from .training.objective.terms import LossName, MetricName

__all__ = [
    "ActivationLike",
    "ActivationName",
    "InitializerLike",
    "InitializerName",
    "LossName",
    "MetricName",
]
