"""The `structgen` command."""
