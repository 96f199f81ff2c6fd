"""A run's losses and metrics, and their averages."""
