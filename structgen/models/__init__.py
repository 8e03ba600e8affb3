"""Transformers models, run over a paged KV pool."""
