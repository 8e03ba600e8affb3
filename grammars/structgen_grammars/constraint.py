"""A constraint as the caller states it, and as it is after all the slow work. Both are plain data."""

import json
from dataclasses import dataclass, field
from typing import Any

from structgen_grammars.errors import GrammarError, GrammarLimitError, InvalidSchemaError

KINDS = ("json_schema", "regex", "ebnf", "choice", "structural_tag")
WHITESPACE = ("standard", "compact", "flexible")
KEY_ORDERS = ("schema", "any")


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the output must be.

    `text` is the pattern, the grammar, or the JSON text of the schema, tag or list of choices. With `after`, the
    output is free text up to and including that marker, and the constraint holds from there. With
    `space_first`, one space comes before the constrained text, unless that may begin with a space of its own.
    """

    kind: str
    text: str
    whitespace: str = "standard"
    key_order: str = "schema"
    extra_keys: bool = False
    after: str | None = None
    space_first: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("kind", KINDS), ("whitespace", WHITESPACE), ("key_order", KEY_ORDERS)):
            if getattr(self, name) not in allowed:
                raise GrammarError(f"{name} must be one of {', '.join(allowed)}, got {getattr(self, name)!r}")
        if not isinstance(self.text, str):
            raise GrammarError(f"a {self.kind} constraint must be a string, got {type(self.text).__name__}")
        if not isinstance(self.extra_keys, bool):
            raise GrammarError(f"extra_keys must be true or false, got {self.extra_keys!r}")
        if self.after is not None and not (isinstance(self.after, str) and self.after):
            raise GrammarError(f"after must be a non-empty string, got {self.after!r}")
        if self.after and self.space_first:
            raise GrammarError("space_first cannot stand beside after, which allows whitespace already")


@dataclass(frozen=True, slots=True)
class Lowered:
    """A constraint in the form that one back end loads, for one vocabulary. Equal keys mean equal grammars."""

    key: str
    constraint: Constraint = field(repr=False)
    backend: str
    program: bytes = field(repr=False)
    needs_source: bool = False
    sites: str = field(default="", repr=False)  # What the mask memo needs to know of the schema
    spaces: tuple[bytes, ...] = field(default=(), repr=False)  # Each schema's, if a source or a budget will need them

    @property
    def size_bytes(self) -> int:
        """About how much memory this holds."""
        return 1024 + len(self.program) + len(self.constraint.text) + len(self.sites) + sum(map(len, self.spaces))


def json_text(value: Any) -> str:
    """The JSON text of a schema, tag or list. A string is JSON text already; a Pydantic class gives its schema."""
    if isinstance(value, str):
        return value
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    try:
        return json.dumps(value, allow_nan=False)
    except RecursionError:
        raise GrammarLimitError("the JSON is nested deeper than Python's recursion limit") from None
    except (TypeError, ValueError) as error:
        raise InvalidSchemaError(f"not JSON data: {error}", "#") from None
