"""Reads a constraint, picks a back end for it and builds that back end's program."""

import json
import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from structgen_grammars.backends import Importing, Program, load_xgrammar, outlines
from structgen_grammars.backends.llguidance import branches
from structgen_grammars.backends.llguidance.doubt import is_about_tokens
from structgen_grammars.constraint import Constraint, Lowered
from structgen_grammars.errors import GrammarError, GrammarLimitError, UnsatisfiableSchemaError, UnsupportedSchemaError
from structgen_grammars.matching.memo.sites import write_sites
from structgen_grammars.regex import tree
from structgen_grammars.regex.python import parse_regex
from structgen_grammars.regex.tree import EMPTY, Choice, Node, Repeat, Sequence, Text, choice, repeat, sequence, walk
from structgen_grammars.schema.compile import Blueprint, SchemaRules, lower_schema
from structgen_grammars.schema.handover import pack
from structgen_grammars.schema.layout.layouts import Options
from structgen_grammars.schema.limits import MAX_WHITESPACE
from structgen_grammars.syntax.ebnf import parse_ebnf
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json, Language
from structgen_grammars.syntax.plain_schema import plain_schema
from structgen_grammars.syntax.tags import parse_structural_tag
from structgen_grammars.vocabulary import Vocabulary

BACKENDS = ("auto", "llguidance", "xgrammar", "outlines")
MAX_SPACE_AFTER_MARKER = 4
# The engines work out a run of forced text in one go, in the middle of a decoding step.
MAX_SHORTEST_CHARS = 100_000
MAX_DEPTH = 1000  # The engines recurse, and an overflow of their stack would end the process.


def lower(
    key: str,
    constraint: Constraint,
    vocabulary: Vocabulary,
    backend: str,
    importing: Importing,
    for_budget: bool = False,
) -> Lowered:
    """Do all the slow work, and raise every refusal."""
    root = _parse(constraint, backend)
    if constraint.space_first and _may_open_with_space(root, constraint):
        constraint = replace(constraint, space_first=False)
    prefix = _prefix(constraint)
    schemas = _lower_schemas(root, constraint, vocabulary.markers)
    if backend in ("xgrammar", "outlines"):
        root = _without_schemas(root, constraint)
    if not isinstance(root, Json):  # A schema has been held to its own limits.
        _check_size(root)
    if backend == "auto":
        backend = _best_backend(constraint, root, vocabulary)
    if backend == "llguidance":
        rules = {name: rules for name, (rules, _) in schemas.items()}
        if prefix is not EMPTY and isinstance(root, GrammarRule) and tree.is_recursive(root):
            # In the rule, the space after the marker is cut into lexemes along with the grammar's own.
            *thinking, space = prefix.children() or (prefix,)
            prefix, root = sequence(*thinking), GrammarRule("", sequence(space, root))
        program = branches.build(root, prefix, rules, constraint, vocabulary)
    else:
        root = sequence(prefix, root)
        _refuse_control_tokens(root, vocabulary, backend)
        program = (outlines if backend == "outlines" else load_xgrammar(importing)).build(root, vocabulary)
    blueprints = [blueprint for _, blueprint in schemas.values()]
    needs_source = any(blueprint.verbatim for blueprint in blueprints)
    is_one_value = constraint.kind == "json_schema" and constraint.after is None
    sites = write_sites(blueprints[0].space) if is_one_value and not needs_source else ""
    spaces = tuple(map(pack, blueprints)) if needs_source or for_budget else ()
    return Lowered(key, constraint, backend, program, needs_source, sites, spaces)


def may_hold_schemas(constraint: Constraint) -> bool:
    """Known without reading the constraint."""
    is_lark_with_json = constraint.kind == "ebnf" and "%json" in constraint.text
    return constraint.kind in ("json_schema", "structural_tag") or is_lark_with_json


def pack_schemas(constraint: Constraint) -> tuple[bytes, ...]:
    """The `spaces` of a constraint that was lowered without them."""
    schemas = _lower_schemas(_parse(constraint), constraint, {}) if may_hold_schemas(constraint) else {}
    return tuple(pack(blueprint) for _, blueprint in schemas.values())


def schemas_in(root: Node) -> dict[Hashable, Json]:
    """The first use of each schema, by its key, in the order of `Lowered.spaces`."""
    found: dict[Hashable, Json] = {}
    for node in walk(root):
        if isinstance(node, Json):
            found.setdefault(node.key, node)
    return found


def load(lowered: Lowered, vocabulary: Vocabulary) -> Program:
    """Hand the program to its back end."""
    if lowered.backend == "llguidance":
        return branches.load(lowered, vocabulary)
    return (outlines if lowered.backend == "outlines" else load_xgrammar()).load(lowered.program, vocabulary)


def loaded_bytes(lowered: Lowered, source: str | None = None) -> int:
    """About how much memory loading will take, with the source if there is one."""
    per_byte = 100 if lowered.backend == "llguidance" else 8
    source_bytes = len(source) * (200 if source.isascii() else 400) if source else 0
    return 300_000 + per_byte * len(lowered.program) + source_bytes


def whole_expression(constraint: Constraint) -> Node:
    """The texts that the constraint admits, with what comes before its marker."""
    return sequence(_prefix(constraint), _parse(constraint))


def _parse(constraint: Constraint, backend: str = "auto") -> Node:
    if constraint.kind == "json_schema":
        return Json(constraint.text)
    if constraint.kind == "regex":
        return parse_regex(constraint.text, may_intersect=backend in ("auto", "llguidance"))
    if constraint.kind == "ebnf":
        return parse_ebnf(constraint.text)
    value = _json_value(constraint)
    if constraint.kind == "structural_tag":
        return parse_structural_tag(value)
    if not (isinstance(value, list) and value and all(isinstance(item, str) for item in value)):
        raise GrammarError("the choices must be a list of at least one string")
    return choice(*map(Text, dict.fromkeys(value)))


def _lower_schemas(
    root: Node, constraint: Constraint, markers: Mapping[str, int]
) -> dict[Hashable, tuple[SchemaRules, Blueprint]]:
    """Also for a forced back end, since this names the place and cause where a schema is invalid or unsatisfiable."""
    lowered = {}
    for index, (key, node) in enumerate(schemas_in(root).items()):
        key_order, most = "any" if node.any_order else constraint.key_order, node.max_whitespace or MAX_WHITESPACE
        options = Options(constraint.whitespace, key_order, constraint.extra_keys, most, node.excludes)
        try:
            padded = constraint.kind == "json_schema"
            lowered[key] = lower_schema(
                node.schema_text, options, f"json{index}", padded=padded, style=node.style, markers=markers
            )
        except GrammarError as error:
            raise error.inside(node.pointer) from None
    return lowered


def _json_value(constraint: Constraint) -> Any:
    try:
        return json.loads(constraint.text)
    except ValueError as error:
        raise GrammarError(f"the {constraint.kind} is not JSON: {error}") from None


def _may_open_with_space(root: Node, constraint: Constraint) -> bool:
    """It errs towards yes."""
    lengths, seen, pending = tree.shortest_lengths(root), set(), [root]
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        match node:
            case Sequence(items):
                pending += items[: next((at + 1 for at, item in enumerate(items) if lengths[item]), None)]
            case Choice() | Repeat() | GrammarRule():
                pending += node.children()
            case Text(value) if not value.startswith(" "):
                pass
            case tree.Chars() if " " not in node:
                pass
            case Json() if constraint.whitespace != "flexible":
                pass
            case _:
                return True
    return False


def _prefix(constraint: Constraint) -> Node:
    if (marker := constraint.after) is None:
        return Text(" ") if constraint.space_first else EMPTY
    space = repeat(tree.one_of(" \t\r\n"), 0, MAX_SPACE_AFTER_MARKER)
    return sequence(FreeText((marker,), (marker,)), Text(marker, marker=True), space)


def _check_size(root: Node) -> None:
    if tree.depth(root) > MAX_DEPTH:
        raise GrammarLimitError(f"the constraint's rules and groups are nested deeper than the limit of {MAX_DEPTH}")
    lengths = tree.shortest_lengths(root)
    if lengths[root] == math.inf:
        raise UnsatisfiableSchemaError("no text satisfies the constraint")
    longest = max(lengths.values())
    if longest == math.inf:
        raise UnsupportedSchemaError("a part of the constraint refers to itself and can never end")
    if longest > MAX_SHORTEST_CHARS:
        raise GrammarLimitError(
            f"a part of the constraint needs more than the limit of {MAX_SHORTEST_CHARS} characters"
        )


def _best_backend(constraint: Constraint, root: Node, vocabulary: Vocabulary) -> str:
    """Only llguidance can take a control token for a marker, and only it runs our schema compiler's rules.

    With recursion its masks cost far less than xgrammar's, as benchmarks/grammars/recursive.py shows.
    """
    if constraint.after or may_hold_schemas(constraint) or isinstance(root, Language) or tree.is_recursive(root):
        return "llguidance"
    return "outlines" if outlines.is_small(root, vocabulary) else "llguidance"


def _without_schemas(root: Node, options: Constraint) -> Node:
    """The same texts, with each schema spelt out as an expression."""
    rebuilt: dict[Node, Node] = {}
    for node in (nodes := walk(root)):
        match node:
            case Json(pointer=pointer, style=style) if style != "json":
                cause = f"only the llguidance back end enforces the style {style!r}"
                raise UnsupportedSchemaError(cause, pointer, "style", 'Use the back end "auto".')
            case Json() if node.any_order or node.excludes or node.max_whitespace:
                cause = "only the llguidance back end enforces any_order, excludes and max_whitespace_cnt"
                raise UnsupportedSchemaError(cause, node.pointer, hint='Use the back end "auto".')
            case Json(schema_text, pointer):
                try:
                    rebuilt[node] = plain_schema(schema_text, options)
                except GrammarError as error:
                    raise error.inside(pointer) from None
            case Sequence(items) | Choice(items) if any(item in rebuilt for item in items):
                join = sequence if isinstance(node, Sequence) else choice
                rebuilt[node] = join(*(rebuilt.get(item, item) for item in items))
            case Repeat(item, least, most) if item in rebuilt:
                rebuilt[node] = repeat(rebuilt[item], least, most)
    for rule in nodes:
        if isinstance(rule, GrammarRule):
            rule.body = rebuilt.get(rule.body, rule.body)
    return rebuilt.get(root, root)


def _refuse_control_tokens(root: Node, vocabulary: Vocabulary, backend: str) -> None:
    for node in walk(root):
        if is_about_tokens(node):
            cause = f"the {backend} back end cannot match single tokens, or limit the length of free text"
            raise UnsupportedSchemaError(cause, hint='Use the back end "auto".')
        if isinstance(node, Text) and node.marker:
            for name in vocabulary.split_at_markers(node.value, control=True)[1::2]:
                if vocabulary.is_special(vocabulary.markers[name]):
                    cause = f"the {backend} back end cannot match the control token {name}"
                    raise UnsupportedSchemaError(cause, hint='Use the back end "auto".')
