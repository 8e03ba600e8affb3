"""Builds and loads llguidance programs, with the rules and the guard of each schema inside them.

A program is a JSON list of branches, which are matched side by side. A branch has the "lark" of all but its schemas,
the rules of its "schemas", and its "spans": each a schema's rule, and the fixed text that opens the value. A tag
with a guard also has a "locator", the grammar that tells where a value begins.

Where llguidance's lexer could lose a parse, the one branch has the whole "tree" in place of "lark" and "spans", and
the rule and edges of each of its "values".
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from structgen_grammars.backends import Program
from structgen_grammars.backends.llguidance.doubt import is_in_doubt, needs_parses
from structgen_grammars.backends.llguidance.edges import edges_of, outline_of
from structgen_grammars.backends.llguidance.guarded import GuardedProgram, GuardedSpan
from structgen_grammars.backends.llguidance.lark import TooManyCopiesError, print_lark
from structgen_grammars.backends.llguidance.locator import for_bytes, print_locator, probe_vocabulary
from structgen_grammars.backends.llguidance.program import NO_FORCING, LarkProgram, try_out
from structgen_grammars.backends.llguidance.recursive import NoLexemesError
from structgen_grammars.backends.llguidance.recursive_forcing import piles_up
from structgen_grammars.backends.llguidance.spans import find_spans, split_branches
from structgen_grammars.backends.llguidance.union import union
from structgen_grammars.backends.parses.masks import KEPT_BYTES
from structgen_grammars.backends.parses.matcher import ParsesProgram
from structgen_grammars.backends.parses.packing import pack_tree, unpack_tree
from structgen_grammars.backends.parses.values import Edges, Schema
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
    whole = sequence(prefix, root)
    if constraint.kind == "json_schema":
        (rules,) = schemas.values()
        return json.dumps([_schema_branch(whole, rules, vocabulary)]).encode()
    edges = cache(lambda node: _own_edges(node, schemas[node.key]))

    def is_safe(expression: Node) -> bool:
        values = [node for node in walk(expression) if isinstance(node, Json)]
        return any(
            not is_in_doubt(expression, {node: outline_of(node, known(node)) for node in values}, vocabulary)
            for known in (edges_of, edges)  # A value's own edges cost a load of its rules, and are seldom needed.
        )

    if not needs_parses(whole):
        parts = split_branches(root)
        if all(is_safe(sequence(prefix, part)) for part in parts):
            with suppress(TooManyCopiesError, NoLexemesError):
                return json.dumps([_lark_branch(part, prefix, schemas, vocabulary) for part in parts]).encode()
    values = [node for node in walk(whole) if isinstance(node, Json)]
    branch = {
        "tree": pack_tree(whole),
        "schemas": list({node.key: schemas[node.key] for node in values}.values()),
        "values": [(schemas[node.key]["start"], edges(node)) for node in values],
    }
    _load_parses(branch, vocabulary, None).matcher().fill_mask(vocabulary.mask_of(()))
    return json.dumps([branch]).encode()


def _schema_branch(whole: Node, rules: SchemaRules, vocabulary: Vocabulary) -> dict[str, Any]:
    """The output ends in one value, so there are no spans to search for, and the guard needs no locator."""
    options = NO_FORCING if rules["needed_chars"] > MAX_FORCED_CHARS else ""
    head = options + print_lark(whole, vocabulary, lambda _: rules["start"])
    try_out(_lark(head, [rules], None), vocabulary)
    return {"lark": head, "schemas": [rules], "spans": [(rules["start"], "")]}


def _lark_branch(
    root: Node, prefix: Node, schemas: Mapping[Hashable, SchemaRules], vocabulary: Vocabulary
) -> dict[str, Any]:
    def json_rule(node: Json) -> str:
        return schemas[node.key]["start"]

    spans = find_spans(root)
    used = [schemas[key] for key in dict.fromkeys(node.key for node, _ in spans)]
    options = NO_FORCING if _needed_chars(root, used) > MAX_FORCED_CHARS or piles_up(root) else ""
    branch: dict[str, Any] = {
        "lark": options + print_lark(sequence(prefix, root), vocabulary, json_rule),
        "schemas": used,
        "spans": list({(json_rule(node), lead): None for node, lead in spans}),
    }
    if any(rules["guard"] is not None for rules in used):
        branch["locator"] = options + print_locator(sequence(prefix, root), json_rule)
    try_out(_lark(branch["lark"], used, None), vocabulary)
    return branch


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
        if "tree" in branch:
            return _load_parses(branch, vocabulary, source)
        branches.append(_load_branch(branch, lowered.constraint, vocabulary, source))
    return branches[0] if len(branches) == 1 else union(branches, vocabulary)


def is_partial(program: bytes) -> bool:
    """Whether a schema in the program had too many negations for all its valid values to be written."""
    return any(rules["is_partial"] for branch in json.loads(program) for rules in branch["schemas"])


def _needed_chars(expression: Node, schemas: list[SchemaRules]) -> float:
    """About the most that a part of the expression takes at its shortest."""
    copies = max([1, *(node.least for node in walk(expression) if isinstance(node, Repeat))])
    return max([*shortest_lengths(expression).values(), *(copies * rules["needed_chars"] for rules in schemas)])


def _load_parses(branch: dict[str, Any], vocabulary: Vocabulary, source: Source | None) -> Program:
    root, rules_of = unpack_tree(branch["tree"]), {rules["start"]: rules for rules in branch["schemas"]}
    by_rule = {
        start: Schema(Edges(*edges), partial(_load_alone, rules_of[start], source), (probe_vocabulary(), vocabulary))
        for start, edges in branch["values"]
    }
    nodes = [node for node in walk(root) if isinstance(node, Json)]
    schemas: dict[Node, Schema] = {
        node: by_rule[start] for node, (start, _) in zip(nodes, branch["values"], strict=True)
    }
    size_bytes = 2 * KEPT_BYTES + sum(600_000 + 200 * len(_lark("", [rules], source)) for rules in branch["schemas"])
    listed = (part for row in branch["tree"] for part in row if isinstance(part, list))  # Such as a node's tokens
    size_bytes += 500 * len(branch["tree"]) + 100 * sum(map(len, listed))
    return Program(size_bytes, ParsesProgram(root, schemas, vocabulary).matcher)


def _load_alone(rules: SchemaRules, source: Source | None, vocabulary: Vocabulary) -> Program:
    """One value as a whole output. Nothing is forced, since the best tokens depend on the text around it."""
    if vocabulary is probe_vocabulary() and "style" in rules:
        rules = {**rules, "lark": for_bytes(rules["lark"]), "style": {**rules["style"], "tokens": []}}
    branch = {"lark": f"{NO_FORCING}start: {rules['start']}\n", "schemas": [rules], "spans": [(rules["start"], "")]}
    return _load_branch(branch, Constraint("json_schema", ""), vocabulary, source)


def _own_edges(node: Json, rules: SchemaRules) -> Edges:
    return edges_of(node, _load_alone(rules, None, probe_vocabulary()).matcher())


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
    lark = head + "".join([rules["lark"] for rules in schemas])
    return lark + _source_terminals(schemas, source) if any(rules["quotings"] for rules in schemas) else lark


def _source_terminals(schemas: list[SchemaRules], source: Source | None) -> str:
    terminals = [
        f"{SOURCE_TERMINALS[quoting]}: {source.pieces(quoting).terminal if source else _ANY_PIECE[quoting]}\n"
        for quoting in dict.fromkeys(quoting for rules in schemas for quoting in rules["quotings"])
    ]
    styled = (quoting for rules in schemas if "style" in rules for quoting in rules["quotings"])
    terminals += (
        f"{RAW}{SOURCE_TERMINALS[quoting]}: {source.pieces(quoting).raw_terminal if source else _ANY_PIECE[True]}\n"
        for quoting in dict.fromkeys(styled)
    )
    return "".join(terminals)
