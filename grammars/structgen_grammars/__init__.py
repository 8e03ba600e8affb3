"""Compiles JSON schemas, regexes, grammars and structural tags into token masks. It needs no model and no torch."""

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
from structgen_grammars.mask_filler import MaskFiller
from structgen_grammars.matcher import Matcher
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
]
