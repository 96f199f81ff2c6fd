"""Shape rules for torch's own operations."""
