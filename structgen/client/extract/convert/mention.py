"""A piece of a text that stands for a typed value."""

from dataclasses import dataclass
from decimal import Decimal

Converted = str | Decimal  # A date, time or duration in ISO 8601, or a number with all its digits.


@dataclass(frozen=True)
class TypedMention:
    """`spelling` is the text at `span`, with each run of white space as one space."""

    spelling: str
    span: tuple[int, int]
    value: Converted
    rival: Converted | None = None  # What it may mean instead, where neither the locale nor the text settles that.
    doubt: str | None = None  # Why it may be wrong, where a locale would not help.


def mention_at(text: str, span: tuple[int, int], value: Converted, rival: Converted | None = None) -> TypedMention:
    """The mention of a value at a place."""
    return TypedMention(" ".join(text[slice(*span)].split()), span, value, None if rival == value else rival)
