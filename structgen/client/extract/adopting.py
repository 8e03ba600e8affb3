"""Which mention of the text a written value stands for, and what its report then says."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.convert.mention import Converted, TypedMention
from structgen.client.extract.tree import Leaf

_UNSURE = 0.5  # Below this confidence, a number that has a mention's digits and not its value was bent by the mask.
_LEAST_DIGITS = 3  # Fewer are the same by chance.


class MentionIndex:
    """A text's mentions of one kind, under each way in which a model may write them."""

    def __init__(self, mentions: Iterable[TypedMention], *, by_digits: bool) -> None:
        self._found: dict[tuple[str, Any], list[TypedMention]] = defaultdict(list)
        for mention in mentions:
            self._add(("quote", mention.spelling), mention)
            self._add(("value", mention.value), mention)
            if mention.rival is not None:
                self._add(("rival", mention.rival), replace(mention, value=mention.rival, rival=mention.value))
            if by_digits and len(digits := _digits(f"{mention.value:f}")) >= _LEAST_DIGITS:
                self._add(("digits", digits), mention)

    def _add(self, key: tuple[str, Any], mention: TypedMention) -> None:
        found = self._found[key]
        # A number is offered with and without its currency, and those are one mention.
        if not found or found[-1].span[1] <= mention.span[0]:
            found.append(mention)

    def meant(self, value: Any) -> list[TypedMention]:
        """The mentions that a value quotes, or else those of the same value, or else those of the same digits."""
        same = exact_json.identity(value)
        keys = [("quote", same), ("value", same), ("rival", same)]
        if isinstance(value, int | float):
            # JSON has no room for a number's own marks, so a model that copies `1.234,50` may write 123450.
            keys.append(("digits", _digits(exact_json.dumps(value))))
        return next(filter(None, map(self._found.get, keys)), [])


def adopt(leaf: Leaf, mention: TypedMention, kind: str) -> None:
    """Give a leaf its mention's value and place. A number that differs stays, unless the model was unsure of it."""
    written, value = leaf.value, spelt(mention.value, kind)
    differs = written != mention.spelling and exact_json.identity(written) != mention.value
    is_unsure = leaf.report is not None and leaf.report["confidence"] < _UNSURE
    is_kept = differs and not (is_unsure and (written < 0) == (value < 0))
    leaf.value, other = (written, value) if is_kept else (value, written)
    if (report := leaf.report) is None:
        return
    report["source_span"] = [leaf.chunk[0] + offset for offset in mention.span]
    if differs:
        doubt: str | None = f"the model wrote {exact_json.dumps(written)} where the text has {mention.spelling}"
    else:
        doubt = _doubt(mention)
    if doubt:
        report["confidence"] /= 2
        report["doubtful"] = doubt
    if differs:
        report["alternatives"] = [{"value": other, "probability": report["confidence"]}]


def _doubt(mention: TypedMention) -> str | None:
    if mention.doubt or mention.rival is None:
        return mention.doubt
    if mention.value == f"{mention.rival}Z":
        return f"the schema needs a time zone and {mention.spelling} has none, so it is in UTC"
    is_century = isinstance(mention.value, str) and mention.value[:2] != str(mention.rival)[:2] and "-" in mention.value
    return f"{mention.spelling} may also mean {mention.rival}" + ("" if is_century else "; a locale would settle it")


def spelt(value: Converted, kind: str) -> Any:
    """A converted value as JSON data."""
    if not isinstance(value, Decimal):
        return value
    return int(value) if kind == "integer" else exact_json.loads(f"{value:f}")


def _digits(figures: str) -> str:
    return "".join(filter(str.isdigit, figures))
