"""Gradient transformations, schedules and their bridge to torch.optim."""
