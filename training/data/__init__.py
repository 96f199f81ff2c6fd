"""Turns every kind of data into batches."""
