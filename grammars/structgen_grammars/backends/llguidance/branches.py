"""Builds and loads llguidance programs, with the rules and the guard of each schema inside them.

A program is a JSON list of branches, which are matched side by side. A branch has the "lark" of all but its schemas,
the rules of its "schemas", and its "spans": each a schema's rule, and the fixed text that opens the value. A tag
with a guard also has a "locator", the grammar that tells where a value begins.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from structgen_grammars.backends import Program
from structgen_grammars.backends.llguidance.guarded import GuardedProgram, GuardedSpan
from structgen_grammars.backends.llguidance.lark import print_lark
from structgen_grammars.backends.llguidance.locator import print_locator
from structgen_grammars.backends.llguidance.program import NO_FORCING, LarkProgram, try_out
from structgen_grammars.backends.llguidance.spans import find_spans, split_branches
from structgen_grammars.backends.llguidance.union import union
from structgen_grammars.constraint import Constraint, Lowered
from structgen_grammars.regex.tree import Node, Repeat, sequence, shortest_lengths, walk
from structgen_grammars.schema.compile import SchemaRules
from structgen_grammars.schema.emit.string_lexemes import SOURCE_TERMINALS
from structgen_grammars.schema.ir.shapes import Quoting
from structgen_grammars.schema.source import Source
from structgen_grammars.schema.styles.lexemes import RAW
from structgen_grammars.syntax.nodes import Json
from structgen_grammars.vocabulary import Vocabulary

# llguidance works out a whole forced run at once, holding the GIL. Where one could be longer, nothing is forced.
MAX_FORCED_CHARS = 50_000

# Stands in for the pieces of a source when there is none: any text, or for "words" any with only single spaces.
_ANY_PIECE: dict[Quoting, str] = {
    True: "/(?s:.*)/",
    "words": r'/( ?([^\s\\]|\\["\\b]|\\u00(0[0-7ef]|1[0-9ab])))* ?/',
}


def build(
    root: Node, prefix: Node, schemas: Mapping[Hashable, SchemaRules], constraint: Constraint, vocabulary: Vocabulary
) -> bytes:
    """The program for `prefix` and then `root`, given the rules of each schema by its key."""
    program = []

    def json_rule(node: Json) -> str:
        return schemas[node.key]["start"]

    for expression in split_branches(root):
        spans = find_spans(expression)
        used = [schemas[key] for key in dict.fromkeys(node.key for node, _ in spans)]
        options = NO_FORCING if _needed_chars(expression, used) > MAX_FORCED_CHARS else ""
        branch: dict[str, Any] = {
            "lark": options + print_lark(sequence(prefix, expression), vocabulary, json_rule),
            "schemas": used,
            "spans": list({(json_rule(node), lead.text): None for node, lead in spans}),
        }
        if constraint.kind != "json_schema" and any(rules["guard"] is not None for rules in used):
            branch["locator"] = options + print_locator(sequence(prefix, expression), json_rule)
        try_out(_lark(branch["lark"], used, None), vocabulary)
        program.append(branch)
    return json.dumps(program).encode()


def load(
    lowered: Lowered, vocabulary: Vocabulary, source: Source | None = None, narrowed: Iterable[SchemaRules] = ()
) -> Program:
    """Make a program ready to give out matchers. Without a source, a verbatim string may be any string.

    The `narrowed` rules take the place of those with the same names.
    """
    replacements = {rules["start"]: rules for rules in narrowed}
    branches = []
    for branch in json.loads(lowered.program):
        branch["schemas"] = [replacements.get(rules["start"], rules) for rules in branch["schemas"]]
        branches.append(_load_branch(branch, lowered.constraint, vocabulary, source))
    return branches[0] if len(branches) == 1 else union(branches, vocabulary)


def is_partial(program: bytes) -> bool:
    """Whether a schema in the program had too many negations for all its valid values to be written."""
    return any(rules["is_partial"] for branch in json.loads(program) for rules in branch["schemas"])


def _needed_chars(expression: Node, schemas: list[SchemaRules]) -> float:
    """About the most that a part of the expression takes at its shortest."""
    copies = max([1, *(node.least for node in walk(expression) if isinstance(node, Repeat))])
    return max([*shortest_lengths(expression).values(), *(copies * rules["needed_chars"] for rules in schemas)])


def _load_branch(
    branch: dict[str, Any], constraint: Constraint, vocabulary: Vocabulary, source: Source | None
) -> Program:
    schemas: list[SchemaRules] = branch["schemas"]
    spans: list[GuardedSpan] = []
    options = NO_FORCING if branch["lark"].startswith(NO_FORCING) else ""
    for rules in schemas:
        if rules["guard"] is not None:
            alone = _lark(f"{options}start: {rules['start']}\n", [rules], source)
            spans += (
                GuardedSpan(
                    None if constraint.kind == "json_schema" else opener.encode(),
                    start,
                    rules["guard"],
                    alone,
                    rules.get("style"),
                )
                for start, opener in branch["spans"]
                if start == rules["start"]
            )
    lark = _lark(branch["lark"], schemas, source)
    if spans:
        locator = _lark(branch["locator"], schemas, source) if "locator" in branch else ""
        program: LarkProgram = GuardedProgram(lark, vocabulary, spans, constraint.after, locator)
    else:
        program = LarkProgram(lark, vocabulary)
    return Program(program.size_bytes, program.matcher)


def _lark(head: str, schemas: list[SchemaRules], source: Source | None) -> str:
    terminals = [
        f"{SOURCE_TERMINALS[quoting]}: {source.pieces(quoting).terminal if source else _ANY_PIECE[quoting]}\n"
        for quoting in dict.fromkeys(quoting for rules in schemas for quoting in rules["quotings"])
    ]
    styled = (quoting for rules in schemas if "style" in rules for quoting in rules["quotings"])
    terminals += (
        f"{RAW}{SOURCE_TERMINALS[quoting]}: {source.pieces(quoting).raw_terminal if source else _ANY_PIECE[True]}\n"
        for quoting in dict.fromkeys(styled)
    )
    return "".join([head, *(rules["lark"] for rules in schemas), *terminals])
