"""The watcher, checks on values, summaries and diagrams."""
