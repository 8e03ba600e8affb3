"""What the validator finds in one finished JSON text, wherever it runs."""

from functools import lru_cache
from typing import NamedTuple

from structgen_grammars.schema.source import Span
from structgen_grammars.schema.validator import Validator

_validator = lru_cache(128)(Validator)


class Question(NamedTuple):
    schema: str
    text: str
    source: str | None = None
    wants_spans: bool = False


class Finding(NamedTuple):
    valid: bool | None  # None: undecided.
    source_spans: dict[str, Span] | None = None


def examine(question: Question) -> Finding:
    """May take any time, and holds the GIL meanwhile."""
    schema, text, source, wants_spans = question
    validator = _validator(schema)
    spans = validator.source_spans(text, source) if wants_spans and source is not None else None
    return Finding(validator.verdict(text, source), spans)
