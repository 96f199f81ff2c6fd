"""Finds shape mistakes in running PyTorch code."""
