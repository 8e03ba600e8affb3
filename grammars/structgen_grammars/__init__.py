"""Compiles JSON schemas, regexes, grammars and structural tags into token masks. It needs no model and no torch."""

from structgen_grammars.check import check_schema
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
