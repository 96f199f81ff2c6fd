"""What is done to a whole model: saving, loading, rewriting and optimizing."""
