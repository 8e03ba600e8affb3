"""Loads transformers' models and runs them over a paged KV pool."""

from structgen.models.errors import ModelError
from structgen.models.registry import Converter, register_converter

__all__ = ["Converter", "ModelError", "register_converter"]
