"""Recurrent cells, and recurrences over whole sequences."""
