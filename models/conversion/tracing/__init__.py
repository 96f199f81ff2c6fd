"""Runs a `forward` on placeholders with named sizes, and records its torch calls."""
