"""The kinds of value that may be quoted from the text and converted, and which kind a subschema is."""

import re
from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from typing import Any

from structgen.client.extract.convert.dates import find_dates, find_datetimes
from structgen.client.extract.convert.durations import find_durations
from structgen.client.extract.convert.mention import TypedMention
from structgen.client.extract.convert.numbers import find_numbers
from structgen.client.extract.convert.times import find_times

# Marks the Pydantic types that their JSON schema does not tell apart. It never reaches a server.
KIND = "x-structgen-kind"

_FINDERS: dict[str, Callable[[str, str | None, str], list[TypedMention]]] = {
    "date": find_dates,
    "time": lambda text, locale, _: find_times(text, locale),
    "date-time": find_datetimes,
    "duration": lambda text, locale, _: find_durations(text, locale),
    "number": find_numbers,
    "integer": find_numbers,
    "decimal": find_numbers,
}
NUMERIC = ("number", "integer", "decimal")
_MARKS = ("decimal", "duration", "time:optional", "time:absent", "date-time:optional", "date-time:absent")

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?"
_ZONE = r"(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_DURATION = (
    r"-?P(?=.)(\d{1,4}Y)?(\d{1,4}M)?(\d{1,4}W)?(\d{1,6}D)?(T(?=.)(\d{1,6}H)?(\d{1,6}M)?(\d{1,9}(\.\d{1,6})?S)?)?"
)


def kind_of(node: dict[str, Any]) -> str | None:
    """A key of _FINDERS. A time or date-time whose zone is "optional" or "absent" has that word after a colon."""
    if {"enum", "const", "x-verbatim"} & node.keys():
        return None
    if node.get(KIND) in _MARKS:
        return str(node[KIND])
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if "string" in types:
        return next((kind for kind in _FINDERS if kind == node.get("format") and kind not in NUMERIC), None)
    return next((kind for kind in ("number", "integer") if kind in types), None)


def find(kind: str, text: str, locale: str | None, document: str | None = None) -> list[TypedMention]:
    """The text's mentions of a kind, in order. Where the text is a chunk, its whole document settles spellings."""
    name, _, zone = kind.partition(":")
    mentions = _FINDERS[name](text, locale, document or text)
    if name == "integer":
        mentions = [whole for mention in mentions if (whole := _as_integer(mention))]
    elif zone == "absent":
        mentions = [mention for mention in mentions if not has_zone(mention)]
    elif name in ("time", "date-time") and not zone:
        # The schema demands a zone. UTC is then a guess, and the value as the text has it is the rival.
        mentions = [m if has_zone(m) else replace(m, value=f"{m.value}Z", rival=m.value) for m in mentions]
    return mentions


def has_zone(mention: TypedMention) -> bool:
    """Whether a time or date-time has a zone."""
    return bool(re.search(f"{_ZONE}$", str(mention.value)))


def shows_zone(times: list[TypedMention]) -> bool:
    """Whether any of these times has a zone beside it, be it one that could not be read."""
    return any(has_zone(time) or time.doubt for time in times)


def plain_form(node: dict[str, Any], may_have_zone: Callable[[], bool]) -> dict[str, Any]:
    """The schema of a value that the model works out. Pydantic takes spellings that the standard's formats do not."""
    name, _, zone = str(node.get(KIND)).partition(":")
    plain = {key: value for key, value in node.items() if not key.startswith("x-structgen-")}
    if name not in ("time", "date-time", "duration"):
        return plain
    pattern = {"time": _CLOCK, "date-time": f"{_DATE}T{_CLOCK}", "duration": _DURATION}[name]
    if zone == "optional" and may_have_zone():
        pattern += f"{_ZONE}?"
    return {key: value for key, value in plain.items() if key != "format"} | {"pattern": f"^{pattern}$"}


def _as_integer(mention: TypedMention) -> TypedMention | None:
    """Of `1.200`, only one reading is whole. Of `2.000` both are, and nobody writes 2 like that."""
    readings = [one for one in (mention.value, mention.rival) if isinstance(one, Decimal) and one == int(one)]
    readings.sort(key=Decimal.copy_abs, reverse=True)
    return replace(mention, value=readings[0], rival=next(iter(readings[1:]), None)) if readings else None
