"""Finds stop strings and stop patterns in text that arrives a token at a time."""
