"""Builds and loads llguidance programs, with the rules and the guard of each schema inside them.

A program is a JSON list of branches, which are matched side by side. A branch has the "lark" of all but its schemas,
its "schemas" by their text, and its "spans": each a schema's rule, and the fixed text that opens the value. A tag
with a guard also has a "locator", the grammar that tells where a value begins.
"""

from __future__ import annotations

import json
from typing import Any

from structgen_grammars.backends import Program
from structgen_grammars.backends.llguidance.guarded import GuardedProgram, GuardedSpan
from structgen_grammars.backends.llguidance.lark import print_lark
from structgen_grammars.backends.llguidance.locator import print_locator
from structgen_grammars.backends.llguidance.program import LarkProgram, try_out
from structgen_grammars.backends.llguidance.spans import find_spans, split_branches
from structgen_grammars.backends.llguidance.union import UnionProgram
from structgen_grammars.constraint import Constraint
from structgen_grammars.errors import GrammarError
from structgen_grammars.regex.tree import Node, sequence
from structgen_grammars.schema.compile import SchemaRules, lower_schema
from structgen_grammars.schema.emit.string_lexemes import SOURCE_TERMINALS
from structgen_grammars.schema.ir.shapes import Quoting
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.source import Source
from structgen_grammars.syntax.nodes import Json
from structgen_grammars.vocabulary import Vocabulary

# What some source could offer, as JSON spells it. For "words", that has no whitespace but single spaces.
_ANY_PIECE: dict[Quoting, str] = {
    True: "/(?s:.*)/",
    "words": r'/( ?([^\s\\]|\\["\\b]|\\u00(0[0-7ef]|1[0-9ab])))* ?/',
}


def build(root: Node, prefix: Node, constraint: Constraint, vocabulary: Vocabulary) -> tuple[bytes, bool]:
    """The program for `prefix` and then `root`, and whether it needs a source."""
    schemas: dict[str, SchemaRules] = {}
    program = []

    def json_rule(node: Json) -> str:
        return schemas[node.schema_text]["start"]

    for expression in split_branches(root):
        spans = find_spans(expression)
        for node, _ in spans:
            if node.schema_text not in schemas:
                schemas[node.schema_text] = _lower(node, constraint, f"json{len(schemas)}")
        branch: dict[str, Any] = {
            "lark": print_lark(sequence(prefix, expression), vocabulary, json_rule),
            "schemas": {node.schema_text: schemas[node.schema_text] for node, _ in spans},
            "spans": list({(json_rule(node), lead.text): None for node, lead in spans}),
        }
        if constraint.kind != "json_schema" and any(rules["guard"] is not None for rules in branch["schemas"].values()):
            branch["locator"] = print_locator(sequence(prefix, expression), json_rule)
        try_out(_lark(branch["lark"], branch["schemas"], _ANY_PIECE), vocabulary)
        program.append(branch)
    return json.dumps(program).encode(), any(rules["quotings"] for rules in schemas.values())


def load(program: bytes, constraint: Constraint, vocabulary: Vocabulary, source: str | None = None) -> Program:
    """Make a program ready to give out matchers. Without a source, a verbatim string may be any string."""
    pieces = None if source is None else Source(source)
    branches = [_load_branch(branch, constraint, vocabulary, pieces) for branch in json.loads(program)]
    return branches[0] if len(branches) == 1 else UnionProgram(branches, vocabulary)


def is_partial(program: bytes) -> bool:
    """Whether a schema in the program had too many negations for all its valid values to be written."""
    return any(rules["is_partial"] for branch in json.loads(program) for rules in branch["schemas"].values())


def _load_branch(
    branch: dict[str, Any], constraint: Constraint, vocabulary: Vocabulary, source: Source | None
) -> Program:
    schemas: dict[str, SchemaRules] = branch["schemas"]
    pieces = _ANY_PIECE
    if source:
        schemas = {text: _for_source(text, rules, constraint, source) for text, rules in schemas.items()}
        pieces = {quoting: source.pieces(quoting).terminal() for quoting in _quotings(schemas)}
    spans: list[GuardedSpan] = []
    for text, rules in schemas.items():
        if rules["guard"] is not None:
            alone = _lark(f"start: {rules['start']}\n", {text: rules}, pieces)
            openers = [opener.encode() for start, opener in branch["spans"] if start == rules["start"]]
            is_whole = constraint.kind == "json_schema"
            spans += (
                GuardedSpan(None if is_whole else opener, rules["start"], rules["guard"], alone) for opener in openers
            )
    lark = _lark(branch["lark"], schemas, pieces)
    if not spans:
        return LarkProgram(lark, vocabulary)
    locator = _lark(branch["locator"], schemas, pieces) if "locator" in branch else ""
    return GuardedProgram(lark, vocabulary, spans, constraint.after, locator)


def _for_source(text: str, rules: SchemaRules, constraint: Constraint, source: Source) -> SchemaRules:
    """Lower the schema again if the source may lack what a verbatim string needs, which closes off its branch."""
    length = rules["quote_length"]
    if all(length and source.pieces(quoting).has_piece_within(length) for quoting in rules["quotings"]):
        return rules
    return _lower(Json(text), constraint, rules["start"], source)


def _lower(node: Json, constraint: Constraint, name: str, source: Source | None = None) -> SchemaRules:
    options = Options(constraint.whitespace, constraint.key_order, constraint.extra_keys)
    try:
        return lower_schema(node.schema_text, options, name, padded=constraint.kind == "json_schema", source=source)
    except GrammarError as error:
        raise error.inside(node.pointer) from None


def _quotings(schemas: dict[str, SchemaRules]) -> list[Quoting]:
    return list(dict.fromkeys(quoting for rules in schemas.values() for quoting in rules["quotings"]))


def _lark(head: str, schemas: dict[str, SchemaRules], pieces: dict[Quoting, str]) -> str:
    sources = [f"{SOURCE_TERMINALS[quoting]}: {pieces[quoting]}\n" for quoting in _quotings(schemas)]
    return "".join([head, *(rules["lark"] for rules in schemas.values()), *sources])
