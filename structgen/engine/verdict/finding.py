"""What the validator finds in one finished JSON text, wherever it runs."""

from functools import lru_cache
from typing import NamedTuple

from structgen_grammars.schema.source import Span
from structgen_grammars.schema.styles.near_json import json_text
from structgen_grammars.schema.styles.reading import read_arguments
from structgen_grammars.schema.styles.table import STYLES
from structgen_grammars.schema.validator import Validator

_validator = lru_cache(128)(Validator)


class Question(NamedTuple):
    schema: str
    text: str
    source: str | None = None
    wants_spans: bool = False
    style: str | None = None  # That of a tool's arguments, if they are not JSON


class Finding(NamedTuple):
    valid: bool | None  # None: undecided.
    source_spans: dict[str, Span] | None = None
    as_json: str | None = None  # What a styled text means under the schema


def examine(question: Question) -> Finding:
    """May take any time, and holds the GIL meanwhile."""
    schema, text, source, wants_spans, style = question
    validator = _validator(schema)
    if style:
        value, _, is_valid = read_arguments(text, STYLES[style], validator, source=source)
        return Finding(is_valid, as_json=json_text(value))
    spans = validator.source_spans(text, source) if wants_spans and source is not None else None
    return Finding(validator.verdict(text, source), spans)
