"""Compiles JSON schemas, regexes, grammars and structural tags into token masks. It needs no model and no torch."""

from typing import TYPE_CHECKING, Any

from structgen_grammars.compiler import GrammarCompiler
from structgen_grammars.constraint import Constraint, Lowered
from structgen_grammars.errors import (
    GrammarError,
    GrammarLimitError,
    InvalidSchemaError,
    UnsatisfiableSchemaError,
    UnsupportedSchemaError,
)
from structgen_grammars.grammar import Grammar
from structgen_grammars.matching.mask_filler import MaskFiller
from structgen_grammars.matching.matcher import Matcher
from structgen_grammars.vocabulary import Vocabulary

if TYPE_CHECKING:
    from structgen_grammars.check import check_schema

__all__ = [
    "Constraint",
    "Grammar",
    "GrammarCompiler",
    "GrammarError",
    "GrammarLimitError",
    "InvalidSchemaError",
    "Lowered",
    "MaskFiller",
    "Matcher",
    "UnsatisfiableSchemaError",
    "UnsupportedSchemaError",
    "Vocabulary",
    "check_schema",
]


def __getattr__(name: str) -> Any:
    """A process that only computes masks need not load the schema test suite."""
    if name != "check_schema":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from structgen_grammars.check import check_schema

    return check_schema
