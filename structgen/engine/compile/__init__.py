"""Compiles constraints in worker processes that can be killed."""
