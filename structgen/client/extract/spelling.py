"""How the model spells a record, which is not quite how the caller's schema does.

- A date, time, duration or number may be a quote from the text, and is converted afterwards.
- Every optional field is written, as null where the text lacks it, so that each is a decision with a confidence.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.adopting import MentionIndex, adopt, spelt
from structgen.client.extract.convert.kinds import KIND, NUMERIC, find, kind_of, plain_form
from structgen.client.extract.convert.mention import Converted, TypedMention
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Node, Slot, listed, shadowed, slotted, subschemas, types_of
from structgen.client.extract.tree import Column, Tree, tree_of, written

_LEFT_OUT = "x-structgen-left-out"  # Marks an optional field whose null means that the key is left out.
_UNQUOTED = "x-structgen-unquoted"  # Marks a date or number whose quote could not be told from a string beside it.
_MOST_DIGITS = 100  # `1e999999` is not written out.
# With one of these beside `properties`, it may matter which keys are present.
_ABOUT_KEYS = frozenset(
    "$ref allOf anyOf oneOf not if minProperties maxProperties dependencies dependentRequired dependentSchemas".split()  # noqa: SIM905
)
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

    def __init__(
        self, schema: Schema, locale: str | None = None, *, is_plain: bool = False, extra_keys: bool = False
    ) -> None:
        self._extra_keys = extra_keys
        self.locale = locale
        self.is_plain = is_plain
        asked = schema.json if is_plain else schema.marked()
        tags = _tags(asked)
        for node in () if is_plain else subschemas(asked):
            _require_all(node, schema, tags)
        for node in () if is_plain else shadowed(asked):
            node[_UNQUOTED] = True
        self.schema = Schema(asked)  # Of a record once it is converted, and until it is finished.
        self.finished = _with_decimal_strings(schema) if KIND in schema.text else schema  # And once it is.
        self.root = Slot(self.schema, self.schema.json)
        slots = [Slot(self.schema, node) for node in subschemas(self.schema.json)]
        self.has_choices = any(slot.options for slot in slots)
        self.has_nulls = any(slot.is_nullable for slot in slots)
        self.has_lists = any("array" in slot.types for slot in slots)
        self._is_rewritten = not is_plain and any(kind_of(node) or _LEFT_OUT in node for node in subschemas(asked))
        self._bounds: dict[str, Schema] = {}

    def spell(self, record: Any, evidence: Evidence) -> Any:
        """What the model should write for a text whose right record is this JSON data."""
        return self._spell(record, self.root, evidence)

    def _spell(self, value: Any, slot: Slot, evidence: Evidence) -> Any:
        if isinstance(value, list):
            return [self._spell(item, slot.inner(index), evidence) for index, item in enumerate(value)]
        if isinstance(value, dict):
            slot = _branch_of(value, slot)
            declared = value.keys() & slot.members
            lists = [keys for keys in slot.values("required") if isinstance(keys, list) and declared <= {*keys}]
            required = min((keys for keys in lists if _can_fill(value, keys, slot)), key=len, default=[])
            value = {key: _blank(slot.inner(key)) for key in required} | value
            keys = [key for key in dict.fromkeys([*slot.members, *value]) if key in value]
            keys = [key for key in keys if self._extra_keys or slot.asks_for(key)]
            return {key: self._spell(value[key], slot.inner(key), evidence) for key in keys}
        for kind, node in slot.convertible:
            label = value
            if kind == "decimal" and isinstance(value, str):
                if (label := _decimal(value, self.locale)) is None:
                    return None if slot.is_nullable and not value.strip() else value
                value = exact_json.SpeltNumber(f"{label:f}")
            for mention in self._offers(kind, node, evidence):
                if mention.value == exact_json.identity(label):
                    return mention.spelling
        return value

    def request_schema(self, evidence: Evidence, *, dates_as_quotes: bool = False) -> Node:
        """The schema that is sent for a text: beside each plain spelling, the quotes that give an allowed value.

        With `dates_as_quotes`, a date, time or duration that can be quoted must be.
        """
        sent = json.loads(self.schema.text)
        for node in list(subschemas(sent)) if self._is_rewritten else ():
            node.pop(_LEFT_OUT, None)
            if kind := kind_of(node):
                quotes = list(dict.fromkeys(mention.spelling for mention in self._offers(kind, node, evidence)))
                plain = plain_form(node, evidence.may_have_zone)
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
        bounds = json.dumps(given := {key: node[key] for key in _BOUNDS if key in node})
        if bounds not in self._bounds:
            self._bounds[bounds] = Schema(bounds)
        for mention in () if node.get(_UNQUOTED) else evidence.typed(kind):
            readings = [value for value in (mention.value, mention.rival) if value is not None]
            allowed = [value for value in readings if not (given and self._bounds[bounds].errors(_plain(value, kind)))]
            if allowed:
                yield mention if allowed == readings else replace(mention, value=allowed[0], rival=None)

    def convert(self, tree: Tree, evidence: Evidence) -> None:
        """Turn the quotes in what the model wrote into values, and give each value that the text holds its place."""
        seen: Counter[tuple[Column, Any]] = Counter()
        indexes: dict[str, MentionIndex] = {}
        for column, slot, leaf in () if self.is_plain else slotted(tree, self.root):
            for kind, node in slot.convertible if leaf.value is not None else ():
                if (key := json.dumps(node)) not in indexes:
                    indexes[key] = MentionIndex(self._allowed(kind, node, evidence), by_digits=kind in NUMERIC)
                if found := indexes[key].meant(leaf.value):
                    # Equal values in a list are successive mentions.
                    count = seen[column, found[0].value]
                    seen[column, found[0].value] += 1
                    adopt(leaf, found[min(count, len(found) - 1)], kind)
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


def _with_decimal_strings(marked: Schema) -> Schema:
    """An adapter keeps its class's schema in the marked form, where a Decimal is only a number."""
    root = marked.marked()
    for node in subschemas(root):
        if node.get(KIND) == "decimal":
            node["type"] = [*types_of(node), "string"]
    return Schema(root)


def _tags(root: Node) -> list[Any]:
    """The names of the fields that tell the branches of a union apart."""
    given = (node.get("discriminator") for node in subschemas(root))
    return [one.get("propertyName") for one in given if isinstance(one, dict)]


def _require_all(node: Node, schema: Schema, tags: list[Any]) -> None:
    properties, required = node.get("properties"), node.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)) or node.keys() & _ABOUT_KEYS:
        return
    for name in [name for name, inner in properties.items() if name not in required and isinstance(inner, dict)]:
        slot = Slot(schema, properties[name])
        defaults = slot.values("default")
        # An empty list says "none of them", so beside a default that has items it cannot also say "not given".
        blank: Any = [] if slot.types == ["array"] and not slot.least_items and not any(defaults) else None
        is_tag = name in tags or (len(slot.types) == 1 and bool(slot.values("const") or slot.values("enum")))
        if is_tag and any(default is not None for default in defaults):
            pass  # It is always written, for null would fit every branch of a union.
        elif blank is None and not slot.is_nullable:
            properties[name] = {"anyOf": [properties[name], {"type": "null"}], _LEFT_OUT: None}
        elif any(default != blank for default in defaults):
            properties[name][_LEFT_OUT] = blank
        node["required"] = required = [*required, name]


def _branch_of(value: dict[str, Any], slot: Slot) -> Slot:
    """The smallest branch of a union that has an object's keys and labels, or else the whole slot."""
    objects = [Slot(slot.schema, branch) for branch in slot.branches if "properties" in branch]
    fitting = [
        one
        for one in (objects if len(objects) > 1 and not slot.values("allOf") else ())
        if value.keys() & slot.members <= one.members.keys()
        and all(_can_fill(value, listed(keys), one) for keys in one.values("required"))
        and not any(_is_other_label(item, one.inner(key)) for key, item in value.items())
    ]
    return min(fitting, key=lambda one: len(one.members), default=slot)


def _is_other_label(value: Any, slot: Slot) -> bool:
    is_listed = bool(slot.values("const") or slot.values("enum")) and "string" not in slot.types
    return isinstance(value, str) and is_listed and exact_json.dumps(value) not in slot.types


def _can_fill(value: dict[str, Any], keys: list[Any], slot: Slot) -> bool:
    """Whether each of these keys that an object lacks has a blank that the model may write."""
    lacking = (slot.inner(str(key)) for key in keys if key not in value)
    return all(one.is_nullable or not one.types or _blank(one) is not None for one in lacking)


def _blank(slot: Slot) -> Any:
    """What the model writes for a field that an example leaves out."""
    return [] if slot.types == ["array"] else None if slot.is_nullable else next(iter(slot.values("default")), None)


def _decimal(label: str, locale: str | None) -> Decimal | None:
    """The number of an example's label, which may be spelt as a text would spell it."""
    with suppress(InvalidOperation):
        return number if (number := Decimal(label)).is_finite() and abs(number.adjusted()) < _MOST_DIGITS else None
    mentions = find("decimal", label, locale)
    return next((Decimal(mention.value) for mention in mentions if mention.spelling == label.strip()), None)


def _plain(value: Converted, kind: str) -> Any:
    return json.loads(exact_json.dumps(spelt(value, kind)))
