"""Explains a call that raised: the axes at fault, where they came from, and the likely fix."""

from . import losses  # noqa: F401 (it registers its functions)
from .notes import Failures

__all__ = ["Failures"]
