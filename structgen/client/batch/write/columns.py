"""The types of a table's columns. The schema proposes one, and it holds if every value fits it without loss."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.convert.kinds import kind_of
from structgen.client.extract.schemas import Schema

DECIMAL_DIGITS = 38  # The most that the readers of Parquet agree on.

_DEEPEST = 4  # Values below this are JSON text, which also ends a recursive schema.
_OPEN_KEYWORDS = ("allOf", "anyOf", "oneOf", "if", "patternProperties", "dependentSchemas", "dependencies")
_DAY, _CLOCK = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d(\.\d{1,6})?"
_MOMENTS: dict[str, tuple[str, Any]] = {
    "date": (_DAY, date),
    "time": (_CLOCK, time),
    "date-time": (rf"{_DAY}T{_CLOCK}(Z|[+-]\d\d:\d\d)?", datetime),
}
_KIND_OF_TYPE = {bool: "boolean", int: "integer", float: "number", exact_json.SpeltNumber: "number"}


@dataclass
class ColumnType:
    """Call `see` with every value, and then `typed` gives each as the type that they all fit.

    The kinds are "text", "boolean", "integer", "number" (a float), "decimal", "date", "time", "date-time", "list" and
    "object". With None, the values decide.
    """

    kind: str | None = None
    item: ColumnType | None = None
    members: dict[str, ColumnType] = field(default_factory=dict)
    has_zone: bool | None = None
    whole_digits: int = 0
    decimals: int = 0
    _is_inferred: bool = False

    def see(self, value: Any) -> None:
        if value is None or self.kind == "text":
            return
        if self.kind is None:
            self.kind, self._is_inferred = _KIND_OF_TYPE.get(type(value), "text"), True
        try:
            self._take(value)
        except (ValueError, ArithmeticError):
            self.kind = "text"

    def _take(self, value: Any) -> None:
        if self.kind in ("integer", "number", "decimal"):
            self._take_number(value)
        elif self.kind in _MOMENTS:
            has_zone = getattr(self._moment(value), "tzinfo", None) is not None
            if self.has_zone not in (None, has_zone):
                raise ValueError("some have a zone and some do not")
            self.has_zone = has_zone
        elif self.kind == "list" and self.item and isinstance(value, list):
            for item in value:
                self.item.see(item)
        elif self.kind == "object" and isinstance(value, dict) and value.keys() <= self.members.keys():
            for name, member in value.items():
                self.members[name].see(member)
        elif not (self.kind == "boolean" and isinstance(value, bool)):
            raise ValueError("it is of another type")

    def _take_number(self, value: Any) -> None:
        if isinstance(value, str) and (self._is_inferred or self.kind != "decimal"):
            raise ValueError("it is text")
        number = _decimal(value)
        self.whole_digits = max(self.whole_digits, number.adjusted() + 1)
        self.decimals = max(self.decimals, -int(number.as_tuple().exponent))
        if self.kind == "integer" and number != number.to_integral_value():
            self.kind = "number" if self.whole_digits <= 15 else "decimal"
        if self.kind == "integer" and not -(2**63) <= number < 2**63:
            self.kind = "decimal"
        if self.kind == "number" and Decimal(repr(float(number))) != number:
            self.kind = "decimal"
        if self.kind == "decimal" and self.whole_digits + self.decimals > DECIMAL_DIGITS:
            raise ValueError("it has too many digits")

    def _moment(self, value: Any) -> Any:
        pattern, moment_type = _MOMENTS[str(self.kind)]
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError("it would be rounded, or lose its zone")
        return moment_type.fromisoformat(value)

    def typed(self, value: Any) -> Any:
        if value is None or self.kind == "boolean":
            return value
        if self.kind in ("integer", "number", "decimal"):
            number = _decimal(value)
            return int(number) if self.kind == "integer" else float(number) if self.kind == "number" else number
        if self.kind in _MOMENTS:
            return self._moment(value)
        if self.kind == "list" and self.item:
            return [self.item.typed(item) for item in value]
        if self.kind == "object":
            return {name: member.typed(value.get(name)) for name, member in self.members.items()}
        return text_of(value)


def _decimal(value: Any) -> Decimal:
    number = Decimal(value if isinstance(value, str) else exact_json.dumps(value))
    if not number.is_finite():
        raise ValueError("it is not finite")
    return number


def text_of(value: Any) -> str:
    """A string as it is and all else as JSON, in a form that UTF-8 can hold."""
    return (value if isinstance(value, str) else exact_json.dumps(value)).encode(errors="backslashreplace").decode()


def closed_properties(node: dict[str, Any]) -> dict[str, Any]:
    """The properties of an object, or none where it could have others, which columns would lose."""
    properties = node.get("properties") or {}
    is_open = (
        node.get("type", "object") != "object"
        or any(keyword in node for keyword in (*_OPEN_KEYWORDS, "minProperties"))
        or node.get("additionalProperties", False) is not False
        or node.get("unevaluatedProperties", False) is not False
        or any(name not in properties for name in node.get("required") or ())
    )
    return {} if is_open else properties


def column_type(schema: Schema, node: Any, depth: int = 0) -> ColumnType:
    """The type that a subschema proposes. `schema` is the whole, as `Schema.marked` gives it."""
    node = _without_null(schema, node)
    if node.get("type") == "array" and "prefixItems" not in node and depth < _DEEPEST:
        return ColumnType("list", item=column_type(schema, node.get("items"), depth + 1))
    if (properties := closed_properties(node)) and depth < _DEEPEST:
        members = {name: column_type(schema, member, depth + 1) for name, member in properties.items()}
        return ColumnType("object", members=members)
    kind = (kind_of(node) or "").partition(":")[0] or node.get("type")
    if kind in ("boolean", "integer", "number", "decimal", *_MOMENTS):
        return ColumnType(str(kind))
    return ColumnType(None if kind is None else "text")


def _without_null(schema: Schema, node: Any) -> dict[str, Any]:
    node = schema.resolve(node)
    branches = [schema.resolve(branch) for branch in node.get("anyOf") or node.get("oneOf") or ()]
    branches = [branch for branch in branches if branch.get("type") != "null"]
    node = branches[0] if len(branches) == 1 else node
    types = [name for name in node["type"] if name != "null"] if isinstance(node.get("type"), list) else []
    return {**node, "type": types[0]} if len(types) == 1 else node


def settled(rows: Iterable[Sequence[Any]], types: Sequence[ColumnType]) -> Iterator[list[Any]]:
    """The rows again, from a temporary file. By the time that the first is given, the types have seen them all."""
    with tempfile.TemporaryFile(prefix="structgen-") as spool:
        for row in rows:
            for column, value in zip(types, row, strict=True):
                column.see(value)
            spool.write(exact_json.dumps(list(row)).encode(errors="surrogatepass") + b"\n")
        spool.seek(0)
        yield from (exact_json.loads(line.decode(errors="surrogatepass")) for line in spool)
