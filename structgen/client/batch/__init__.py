"""Extraction over files: reading them, keeping progress, writing and scoring the records."""
