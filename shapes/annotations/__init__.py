"""Checks the shapes in function signatures: `Shape` annotations, and jaxtyping's."""
