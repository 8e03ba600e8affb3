"""Decides how each value is written: which keys, in what order, and how many items."""
