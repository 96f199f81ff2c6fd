"""Finds values that leak between samples or from later positions."""
