"""How the model spells a record, which is not quite how the caller's schema does.

- A date, time, duration or number may be a quote from the text, and is converted afterwards.
- Every optional field is written, as null where the text lacks it, so that each is a decision with a confidence.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.convert.kinds import KIND, NUMERIC, kind_of, plain_form
from structgen.client.extract.convert.mention import Converted, TypedMention
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, slotted, subschemas, types_of
from structgen.client.extract.tree import Column, Leaf, Tree, tree_of, written

_LEFT_OUT = "x-structgen-left-out"  # Marks an optional field whose null means that the key is left out.
# With one of these beside `properties`, it may matter which keys are present.
_ABOUT_KEYS = frozenset(
    "$ref allOf anyOf oneOf not if minProperties maxProperties dependencies dependentRequired dependentSchemas".split()  # noqa: SIM905
)
_UNSURE = 0.5  # From this confidence on, a number that the text lacks is taken to have been worked out.
_BOUNDS = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "pattern",
    "minLength",
    "maxLength",
)


class Spelling:
    """Translates between the caller's records and the model's, in both directions.

    With `is_plain` the two are the same. That is for the rare schema whose logic a translation breaks.
    """

    def __init__(self, schema: Schema, locale: str | None = None, *, is_plain: bool = False) -> None:
        self.locale = locale
        self.is_plain = is_plain
        asked = schema.json if is_plain else schema.marked()
        for node in () if is_plain else subschemas(asked):
            _require_all(node, schema)
        self.schema = Schema(asked)  # Of a record once it is converted, and until it is finished.
        self.root = Slot(self.schema, self.schema.json)
        slots = [Slot(self.schema, node) for node in subschemas(self.schema.json)]
        self.has_choices = any(slot.options for slot in slots)
        self.has_nulls = any(slot.is_nullable for slot in slots)
        self.has_lists = any("array" in slot.types for slot in slots)
        self._bounds: dict[str, Schema] = {}

    def spell(self, record: Any, text: str) -> Any:
        """What the model should write for a text whose right record is this JSON data."""
        return self._spell(record, self.root, Evidence(text, self.locale))

    def _spell(self, value: Any, slot: Slot, evidence: Evidence) -> Any:
        if isinstance(value, list):
            return [self._spell(item, slot.inner(index), evidence) for index, item in enumerate(value)]
        if isinstance(value, dict):
            declared = value.keys() & slot.members
            branches = [keys for keys in slot.values("required") if isinstance(keys, list) and declared <= {*keys}]
            blank: dict[str, Any] = {
                key: [] if slot.inner(key).types == ["array"] else None for key in min(branches, key=len, default=[])
            }
            value = blank | value
            keys = [key for key in dict.fromkeys([*slot.members, *value]) if key in value]
            return {key: self._spell(value[key], slot.inner(key), evidence) for key in keys}
        for kind, node in slot.convertible:
            for mention in self._offers(kind, node, evidence):
                if _is_same(mention.value, value, kind):
                    return mention.spelling
            if kind == "decimal" and _is_decimal(value):
                return exact_json.SpeltNumber(f"{Decimal(value):f}")
        return value

    def request_schema(self, evidence: Evidence, *, dates_as_quotes: bool = False) -> Node:
        """The schema that is sent for a text: beside each plain spelling, the quotes that give an allowed value.

        With `dates_as_quotes`, a date, time or duration that can be quoted must be.
        """
        sent = json.loads(self.schema.text)
        for node in () if self.is_plain else list(subschemas(sent)):
            node.pop(_LEFT_OUT, None)
            if kind := kind_of(node):
                quotes = list(dict.fromkeys(mention.spelling for mention in self._offers(kind, node, evidence)))
                plain = plain_form(node, evidence.text)
                shared = {key: plain.pop(key) for key in ("$schema", "$id", "$defs", "definitions") if key in plain}
                if dates_as_quotes and quotes and kind not in NUMERIC:
                    plain = {"type": "null"} if "null" in types_of(plain) else {"enum": quotes}
                node.clear()
                node.update(shared | ({"anyOf": [plain, {"enum": quotes}]} if quotes else plain))
        return sent

    def _offers(self, kind: str, node: Node, evidence: Evidence) -> Iterator[TypedMention]:
        """An integer in plain figures is not offered: it needs no quotes, and the schema then seldom changes."""
        return (
            mention
            for mention in self._allowed(kind, node, evidence)
            if kind != "integer" or re.search(r"\d\D\d", mention.spelling)
        )

    def _allowed(self, kind: str, node: Node, evidence: Evidence) -> Iterator[TypedMention]:
        bounds = json.dumps({key: node[key] for key in _BOUNDS if key in node})
        if bounds not in self._bounds:
            self._bounds[bounds] = Schema(bounds)
        for mention in evidence.typed(kind):
            readings = [value for value in (mention.value, mention.rival) if value is not None]
            allowed = [value for value in readings if not self._bounds[bounds].errors(_plain(value, kind))]
            if allowed:
                yield mention if allowed == readings else replace(mention, value=allowed[0], rival=None)

    def convert(self, tree: Tree, evidence: Evidence) -> None:
        """Turn the quotes in what the model wrote into values, and give each value that the text holds its place."""
        seen: Counter[tuple[Column, Any]] = Counter()
        allowed: dict[tuple[Column, str], list[TypedMention]] = {}
        for column, slot, leaf in () if self.is_plain else slotted(tree, self.root):
            for kind, node in slot.convertible if leaf.value is not None else ():
                if (key := (column, json.dumps(node))) not in allowed:
                    allowed[key] = list(self._allowed(kind, node, evidence))
                if found := _meant(leaf, allowed[key], kind):
                    # Equal values in a list are successive mentions.
                    count = seen[column, found[0].value]
                    seen[column, found[0].value] += 1
                    _adopt(leaf, found[min(count, len(found) - 1)], kind)
                    leaf.places = [mention.span for mention in found]
                    break

    def finish(self, result: Result) -> Result:
        """A converted record as the caller's schema has it. A Decimal becomes a string, which keeps its digits."""
        if KIND not in self.schema.text and _LEFT_OUT not in self.schema.text:
            return result
        tree = tree_of(result, (0, 0))
        for _, slot, leaf in slotted(tree, self.root):
            leaf.is_left_out = leaf.value in (None, []) and leaf.value in slot.values(_LEFT_OUT)
            if any(kind == "decimal" for kind, _ in slot.convertible) and type(leaf.value) in (
                int,
                exact_json.SpeltNumber,
            ):
                leaf.value = exact_json.dumps(leaf.value)
        return replace(written(tree), steered=result.steered)


def _require_all(node: Node, schema: Schema) -> None:
    properties, required = node.get("properties"), node.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or node.keys() & _ABOUT_KEYS:
        return
    for name in [name for name, inner in properties.items() if name not in required and isinstance(inner, dict)]:
        slot = Slot(schema, properties[name])
        blank: Any = [] if slot.types == ["array"] and not slot.least_items else None
        if blank is None and not slot.is_nullable:
            properties[name] = {"anyOf": [properties[name], {"type": "null"}], _LEFT_OUT: None}
        elif any(default != blank for default in slot.values("default")):
            properties[name][_LEFT_OUT] = blank
        node["required"] = required = [*required, name]


def _meant(leaf: Leaf, mentions: list[TypedMention], kind: str) -> list[TypedMention]:
    """The mentions that a written value stands for: those that it quotes, or else those of the same value."""
    value, is_unsure = leaf.value, leaf.report is not None and leaf.report["confidence"] < _UNSURE
    if found := [mention for mention in mentions if mention.spelling == value]:
        return found
    found = [mention for mention in mentions if _is_same(mention.value, value, kind)]
    found = found or [
        replace(m, value=m.rival, rival=m.value) for m in mentions if m.rival and _is_same(m.rival, value, kind)
    ]
    if not found and is_unsure and kind in NUMERIC and len(figures := _figures(exact_json.dumps(value))) > 2:
        # JSON has no room for a number's own marks, so a model that copies `1.234,50` may write 123450.
        found = [m for m in mentions if _figures(m.spelling) == figures]
    # A number is offered with and without its currency, and those are one mention.
    return [
        m
        for index, m in enumerate(found)
        if not any(m.span[0] < o.span[1] and o.span[0] < m.span[1] for o in found[max(0, index - 3) : index])
    ]


def _adopt(leaf: Leaf, mention: TypedMention, kind: str) -> None:
    leaf.value = _spelt(mention.value, kind)
    if leaf.report is None:
        return
    leaf.report["source_span"] = [leaf.chunk[0] + offset for offset in mention.span]
    if mention.rival is not None:
        leaf.report["confidence"] /= 2
        if mention.value == f"{mention.rival}Z":
            leaf.report["doubtful"] = f"the schema needs a time zone and {mention.spelling} has none, so it is in UTC"
        else:
            leaf.report["doubtful"] = f"{mention.spelling} may also mean {mention.rival}; a locale would settle it"


def _spelt(value: Converted, kind: str) -> Any:
    if isinstance(value, str):
        return value
    return int(value) if kind == "integer" else exact_json.loads(f"{value:f}")


def _plain(value: Converted, kind: str) -> Any:
    return json.loads(exact_json.dumps(_spelt(value, kind)))


def _is_same(converted: Converted, value: Any, kind: str) -> bool:
    if kind == "decimal" and _is_decimal(value):
        return converted == Decimal(value)
    return bool(converted == exact_json.identity(value))


def _is_decimal(value: Any) -> bool:
    """Whether this is a Decimal as Pydantic writes one."""
    return isinstance(value, str) and bool(re.fullmatch(r"-?\d+(\.\d+)?(E[+-]?\d\d?)?", value))


def _figures(spelling: str) -> str:
    return "".join(filter(str.isdigit, spelling))
