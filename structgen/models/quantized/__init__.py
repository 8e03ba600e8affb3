"""Checkpoints whose weights are stored in 4 or 8 bits."""
