"""Everything behind `as_optimizer`."""
