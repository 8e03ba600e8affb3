"""Clients of a structgen server or engine, and the extraction pipeline. `structgen` exports the public names."""
