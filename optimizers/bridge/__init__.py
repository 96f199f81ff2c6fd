"""The implementation of `as_optimizer`, which adapts a transformation to `torch.optim`."""
