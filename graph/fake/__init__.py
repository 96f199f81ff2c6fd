"""Runs code that has no shape rule on fake tensors. It uses torch's private tracing interfaces."""
