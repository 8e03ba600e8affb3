"""Reads a schema document into terms. No other stage sees raw keywords."""
