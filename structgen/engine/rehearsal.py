"""Made-up constraints that a server's processes go through at start, so that no request waits for a table or import."""

import json
from contextlib import suppress

from structgen_grammars import Constraint, GrammarCompiler, GrammarError, Lowered, check_schema

_FORMATS = ("date", "time", "date-time", "duration", "email", "uri", "uuid")
_FIELDS = {
    "quote": {"type": "string", "x-verbatim": True},
    "set": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "word": {"type": "string", "pattern": r"^\p{L}\w$"},
    "number": {"type": "number", "minimum": 0},
    **{name: {"type": "string", "format": name} for name in _FORMATS},
}
_PLAIN_SCHEMA = '{"type": "array", "items": {"type": "string"}}'
_CONSTRAINTS = (
    Constraint("json_schema", json.dumps({"type": "object", "properties": _FIELDS})),
    Constraint("json_schema", _PLAIN_SCHEMA),
    Constraint("regex", r"(?i)\w\d\s"),
    Constraint("choice", '["yes", "no"]'),
    Constraint("ebnf", 'root ::= "(" root ")" | "a"'),
)
_SOURCE = "a source"
_BUDGET = 64


def rehearse_compiles(compiler: GrammarCompiler) -> None:
    """For the nursery, whose workers then share the tables, and any import of xgrammar and its torch."""
    _lower(compiler)
    check_schema(_PLAIN_SCHEMA)


def rehearse_masks(compiler: GrammarCompiler) -> None:
    """For the core and the front end: bind, mask and check with each back end."""
    scratch = _without_caches(compiler)
    for lowered in _lower(compiler):
        with suppress(GrammarError):
            grammar = scratch.bind(lowered)
            grammar.check("{}", _SOURCE)
            for matcher in (grammar.matcher(_SOURCE), grammar.budget_matcher(_BUDGET, _SOURCE)):
                matcher.accept_forced()
                matcher.fill_mask(compiler.vocabulary.mask_of(()))


def _lower(compiler: GrammarCompiler) -> list[Lowered]:
    scratch, lowered = _without_caches(compiler), []
    for constraint in _CONSTRAINTS:
        # A forced back end, or a vocabulary, may not manage them all. Schemas are served even without xgrammar.
        with suppress(GrammarError, ImportError):
            lowered.append(scratch.lower(constraint, for_budget=True))
    return lowered


def _without_caches(compiler: GrammarCompiler) -> GrammarCompiler:
    """What is slow to build belongs to the vocabulary and the modules, so a second compiler serves as well."""
    return GrammarCompiler(compiler.vocabulary, backend=compiler.backend)
