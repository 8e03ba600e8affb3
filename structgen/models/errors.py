"""The error that loading or running a model raises."""

from structgen.errors import StructgenError


class ModelError(StructgenError, RuntimeError):
    """A model cannot be loaded or run as asked. The message says why, and what to change."""
