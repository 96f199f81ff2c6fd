"""The layer catalogue."""
