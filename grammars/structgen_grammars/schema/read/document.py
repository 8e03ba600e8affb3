"""A schema document: its subschemas, and where its references lead. Nothing outside it is ever fetched."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from jsonpointer import escape, unescape

from structgen_grammars.errors import InvalidSchemaError, UnsupportedSchemaError
from structgen_grammars.schema import limits
from structgen_grammars.schema.read.keywords import UNDECLARED, draft_of

_ROOT_URI = "https://structgen.invalid/root"
_ESCAPED_ASCII = re.compile(r"\\u00[2-7]")
_DATA_KEYWORDS = frozenset({"enum", "const", "default", "examples"})
_NAME_MAPS = frozenset({"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"})


class Place(NamedTuple):
    """A subschema, with all that its meaning depends on."""

    schema: Any
    pointer: str
    draft: int
    base: str  # The URI of the resource that it is in
    scope: tuple[str, ...]  # The resources entered on the way here that a dynamic reference could lead to

    @property
    def identity(self) -> tuple[str, tuple[str, ...]]:
        return self.pointer, self.scope


class SchemaDocument:
    def __init__(self, text: str) -> None:
        try:
            schema = json.loads(text)
        except RecursionError:
            raise limits.exceeded("the schema is nested too deeply", "MAX_NESTING", "#") from None
        except ValueError as error:
            raise InvalidSchemaError(f"the schema is not JSON: {error}", "#") from None
        # Only with dynamic references does a place depend on the way to it. An escape could hide their names.
        self._is_dynamic = "$dynamicRef" in text or "$recursiveRef" in text or bool(_ESCAPED_ASCII.search(text))
        draft = draft_of(schema, UNDECLARED, "#") if isinstance(schema, dict) else UNDECLARED
        self._top = _enter(Place(schema, "#", draft, _ROOT_URI, ()))
        self.root = self._scoped(self._top, ())

    def child(self, parent: Place, schema: Any, path: str) -> Place:
        """The subschema at `path`, which is one or more escaped steps below `parent`."""
        place = Place(schema, f"{parent.pointer}/{path}", parent.draft, parent.base, parent.scope)
        if isinstance(schema, dict) and ("$id" in schema or "id" in schema):
            return self._scoped(_enter(place), parent.scope)
        return place

    def follow(self, place: Place, keyword: str) -> Place:
        """Where the place's `$ref`, `$dynamicRef` or `$recursiveRef` leads."""
        reference, pointer = place.schema[keyword], f"{place.pointer}/{keyword}"
        if not isinstance(reference, str):
            raise InvalidSchemaError(f"{keyword} must be a string", pointer, keyword)
        address, _, fragment = reference.partition("#")
        uri, fragment = _join(place.base, address), unquote(fragment)
        if uri != self._top.base and (uri, "") not in self._index:
            cause = f"{reference!r} is in another document, and none is ever fetched"
            raise UnsupportedSchemaError(cause, pointer, keyword, "Copy it into $defs.")
        # Many schemas put an id on every part, and still mean their pointers to start from the top.
        target = self._find(uri, fragment) or (None if address else self._find(self._top.base, fragment))
        if target is None:
            raise InvalidSchemaError(f"{reference!r} leads nowhere", pointer, keyword)
        if keyword != "$ref" and fragment in self._dynamic_anchors.get(uri, ()):
            outermost = next((outer for outer in place.scope if fragment in self._dynamic_anchors[outer]), uri)
            target = self._index[outermost, fragment]
        return self._scoped(target, place.scope)

    def _find(self, uri: str, fragment: str) -> Place | None:
        if fragment and not fragment.startswith("/"):
            return self._index.get((uri, fragment))
        place = self._top if uri == self._top.base else self._index[uri, ""]
        for step in fragment.split("/")[1:]:
            key, holder = unescape(step), place.schema
            if isinstance(holder, list) and key.isdecimal() and len(key) < 10 and int(key) < len(holder):
                place = _below(place, holder[int(key)], key)
            elif isinstance(holder, dict) and key in holder:
                place = _below(place, holder[key], key)
            else:
                return None
        return place

    def _scoped(self, place: Place, scope: tuple[str, ...]) -> Place:
        if not self._is_dynamic or not isinstance(self._top.schema, dict):
            return place
        taken = {name for uri in scope for name in self._dynamic_anchors[uri]}
        adds_anchor = not taken.issuperset(self._dynamic_anchors.get(place.base, ()))
        return place._replace(scope=(*scope, place.base) if adds_anchor else scope)

    @cached_property
    def _index(self) -> dict[tuple[str, str], Place]:
        """Resources by (URI, "") and anchors by (URI, name)."""
        index: dict[tuple[str, str], Place] = {}
        for place in self._walk():
            index.setdefault((place.base, ""), place)
            names = [place.schema.get("$anchor"), place.schema.get("$dynamicAnchor"), _id(place).partition("#")[2]]
            for name in names:
                if isinstance(name, str):
                    index.setdefault((place.base, name), place)
        return index

    @cached_property
    def _dynamic_anchors(self) -> dict[str, set[str]]:
        """The dynamic anchors of each resource that has any. `$recursiveAnchor` counts as one with an empty name."""
        anchors: dict[str, set[str]] = {}
        for (uri, name), place in self._index.items():
            if place.schema.get("$dynamicAnchor") == name or (
                not name and place.schema.get("$recursiveAnchor") is True
            ):
                anchors.setdefault(uri, set()).add(name)
        return anchors

    def _walk(self) -> Iterator[Place]:
        """Every object that may be a schema, each before those inside it."""
        pending = [(self._top, False)]
        while pending:
            place, holds_names = pending.pop()
            is_schema = isinstance(place.schema, dict) and not holds_names
            if is_schema:
                yield place
            children = place.schema.items() if isinstance(place.schema, dict) else enumerate(place.schema)
            for key, value in reversed(list(children)):
                if isinstance(value, dict | list) and not (is_schema and key in _DATA_KEYWORDS):
                    pending.append((_below(place, value, str(key)), is_schema and key in _NAME_MAPS))


def _below(place: Place, value: Any, key: str) -> Place:
    return _enter(Place(value, f"{place.pointer}/{escape(key)}", place.draft, place.base, ()))


def _id(place: Place) -> str:
    schema = place.schema
    if not isinstance(schema, dict) or (4 <= place.draft <= 7 and "$ref" in schema and place.pointer != "#"):
        return ""
    found = schema.get("$id", schema.get("id") if place.draft <= 4 else None)
    return found if isinstance(found, str) else ""


def _enter(place: Place) -> Place:
    """Take on the base URI and draft of a subschema that is a resource of its own."""
    address = _id(place).partition("#")[0]
    if not address:
        return place
    return place._replace(base=_join(place.base, address), draft=draft_of(place.schema, place.draft, place.pointer))


def _join(base: str, address: str) -> str:
    try:
        return urljoin(base, address)
    except ValueError:
        return address
