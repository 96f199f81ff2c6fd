"""Finds mistakes by experiment: it changes a module's inputs, and compares the outputs.

`probe` runs the module, and `experiment` varies its inputs along one axis. `batch` and `sequences`
hold the relations that a correct model keeps. When one fails, `recording` reruns the module and
compares every torch call, and `locating` picks the lines to cite.
"""
