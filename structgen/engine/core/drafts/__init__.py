"""Guesses of what a sample will write next, which one step checks all at once."""
