"""Picks a back end for a constraint and builds its program."""

from __future__ import annotations

from structgen_grammars.backends import Importing, Program, llguidance
from structgen_grammars.constraint import Constraint, Lowered
from structgen_grammars.errors import UnsupportedSchemaError
from structgen_grammars.json_rules import json_rules
from structgen_grammars.vocabulary import Vocabulary

BACKENDS = ("auto", "llguidance", "xgrammar", "outlines")


def lower(key: str, constraint: Constraint, vocabulary: Vocabulary, backend: str, importing: Importing) -> Lowered:
    """Do all the slow work, and raise every refusal."""
    if constraint.kind != "json_schema" or constraint.after or backend not in ("auto", "llguidance"):
        raise UnsupportedSchemaError(f"the {backend} back end cannot enforce this {constraint.kind}")
    rules = json_rules(constraint.text, constraint, "json")
    program = llguidance.build(f"start: {rules.start}\n{rules.lark}", vocabulary)
    return Lowered(key, constraint, "llguidance", program, rules.needs_source)


def load(lowered: Lowered, vocabulary: Vocabulary) -> Program:
    """Hand the program to its back end."""
    return llguidance.LarkProgram(lowered.program, vocabulary)
