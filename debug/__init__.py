"""The watcher, checks on values, summaries and diagrams."""

from .watcher import Finding, Watcher, watch

__all__ = ["Finding", "Watcher", "watch"]
