"""Clients for a structgen server. Nothing here imports torch or the server."""
