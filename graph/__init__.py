"""Symbols, the layer base class, models and building."""
