"""Reads the keywords that speak of one type into shapes, and checks that they are well formed."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

from jsonpointer import escape

from structgen_grammars.errors import GrammarError, InvalidSchemaError
from structgen_grammars.regex.assertions import language
from structgen_grammars.schema import limits
from structgen_grammars.schema.ir import formats, numbers
from structgen_grammars.schema.ir.shapes import (
    NO_OTHER_KEY,
    WHOLE,
    Arrays,
    Atom,
    Bound,
    Constants,
    Numbers,
    Objects,
    Pattern,
    Shape,
    Strings,
)
from structgen_grammars.schema.ir.terms import NEVER, Term
from structgen_grammars.schema.read.document import Place, SchemaDocument
from structgen_grammars.schema.read.keywords import current_keywords

_KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string"}
_TYPE_NAMES = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}
_NO_REAL_BOUND = 2**31 - 2


class Keywords:
    """The keywords of one subschema, with getters that check their values."""

    __slots__ = ("_old_names", "document", "place", "values")

    def __init__(self, place: Place, document: SchemaDocument) -> None:
        self.place, self.document = place, document
        self.values, self._old_names = current_keywords(place.schema, place.draft, place.pointer)

    def spelt(self, keyword: str) -> str:
        """The keyword as the schema's text has it."""
        return self._old_names.get(keyword, keyword)

    def pointer(self, keyword: str) -> str:
        return f"{self.place.pointer}/{self.spelt(keyword)}"

    def invalid(self, keyword: str, wanted: str, hint: str | None = None) -> InvalidSchemaError:
        cause = f"{self.spelt(keyword)} must be {wanted}, got {json.dumps(self.values[keyword])[:60]}"
        return InvalidSchemaError(cause, self.pointer(keyword), self.spelt(keyword), hint)

    def get(self, keyword: str, wanted: type) -> Any:
        """The value, or the empty one of its type."""
        if keyword not in self.values:
            return wanted()
        if not isinstance(self.values[keyword], wanted):
            raise self.invalid(keyword, _TYPE_NAMES[wanted])
        return self.values[keyword]

    def child(self, keyword: str) -> Place:
        """The subschema that is a keyword's value; `true` if the keyword is absent."""
        return self.document.child(self.place, self.values.get(keyword, True), self.spelt(keyword))

    def children(self, keyword: str) -> list[Place]:
        listed = enumerate(self.get(keyword, list))
        return [self.document.child(self.place, schema, f"{self.spelt(keyword)}/{i}") for i, schema in listed]

    def named_children(self, keyword: str) -> dict[str, Place]:
        path, named = self.spelt(keyword), self.get(keyword, dict).items()
        return {name: self.document.child(self.place, schema, f"{path}/{escape(name)}") for name, schema in named}

    def followed(self, keyword: str) -> Place:
        return self.document.follow(self.place, keyword)

    def names(self, keyword: str, value: Any) -> list[str]:
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            hint = "List the property in its parent's required." if isinstance(value, bool) else None
            raise self.invalid(keyword, "an array of property names", hint)
        return value

    def number(self, keyword: str) -> int | float:
        value = self.values[keyword]
        if type(value) is not int and not (type(value) is float and math.isfinite(value)):
            raise self.invalid(keyword, "a finite number")
        return value

    def counts(self, low: str, high: str, default: int = 0) -> tuple[int, float]:
        """A pair such as minItems and maxItems."""
        least = self._count(low) if low in self.values else default
        if least > limits.MAX_MIN_COUNT:
            raise limits.exceeded(f"{low} is too large", "MAX_MIN_COUNT", self.pointer(low))
        most = self._count(high) if high in self.values else math.inf
        return least, math.inf if most > _NO_REAL_BOUND else most

    def _count(self, keyword: str) -> int:
        value = self.number(keyword)
        if value < 0 or value != int(value):
            raise self.invalid(keyword, "a whole number, 0 or more")
        return int(value)


def types(keywords: Keywords) -> list[str]:
    """The names in `type`."""
    value = keywords.values["type"]
    names = value if isinstance(value, list) and value else [value]
    for name in names:
        if not isinstance(name, str) or not (name in WHOLE or name == "integer"):
            raise keywords.invalid("type", f"one or more of {', '.join(WHOLE)} and integer")
    return names


def number_shape(keywords: Keywords) -> Numbers:
    def bounds(inclusive: str, exclusive: str) -> list[Bound]:
        present = (keyword for keyword in (inclusive, exclusive) if keyword in keywords.values)
        return [Bound(numbers.exact(keywords.number(keyword)), keyword == exclusive) for keyword in present]

    step = numbers.exact(keywords.number("multipleOf")) if "multipleOf" in keywords.values else None
    if step is not None and step <= 0:
        raise keywords.invalid("multipleOf", "greater than 0")
    low, high = bounds("minimum", "exclusiveMinimum"), bounds("maximum", "exclusiveMaximum")
    return Numbers(low=numbers.tightest_low(*low), high=numbers.tightest_high(*high), step=step)


def string_shape(keywords: Keywords) -> Strings:
    patterns = []
    if "pattern" in keywords.values:
        patterns.append(pattern(keywords.get("pattern", str), keywords.pointer("pattern"), "pattern"))
    if (name := keywords.get("format", str)) in formats.FORMATS:
        patterns.append(formats.pattern(name))
    verbatim = keywords.values.get("x-verbatim", False)
    if not isinstance(verbatim, bool) and verbatim != "words":
        raise keywords.invalid("x-verbatim", 'true, false or "words"')
    low, high = keywords.counts("minLength", "maxLength")
    return Strings(min_length=low, max_length=high, patterns=tuple(patterns), verbatim=verbatim)


def pattern(text: str, pointer: str, keyword: str) -> Pattern:
    try:
        regex = language(text)
    except GrammarError as error:
        raise type(error)(error.cause, pointer, keyword, error.hint) from None
    return Pattern(regex, regex)


def constant_shapes(
    values: list[Any], pointer: str, count_part: Callable[[str], None], depth: int = 0
) -> tuple[Shape, ...]:
    """The shapes that admit exactly these values."""
    if depth > limits.MAX_NESTING:
        raise limits.exceeded("a constant is nested too deeply", "MAX_NESTING", pointer)

    def only(value: Any) -> Term:
        count_part(pointer)
        return Atom(pointer, constant_shapes([value], pointer, count_part, depth + 1))

    scalars: dict[str, dict[Any, None]] = {}
    containers: list[Shape] = []
    for value in values:
        if isinstance(value, dict | list):
            count_part(pointer)
            containers.append(_container(value, only))
        elif isinstance(value, float) and not math.isfinite(value):
            raise InvalidSchemaError("a listed number is not finite", pointer)
        else:
            scalars.setdefault(_KINDS[type(value)], {})[value] = None
    return (*(Constants(kind, tuple(listed)) for kind, listed in scalars.items()), *containers)


def _container(value: dict[str, Any] | list[Any], only: Callable[[Any], Term]) -> Shape:
    if isinstance(value, list):
        return Arrays(prefix=tuple(map(only, value)), rest=NEVER, min_items=len(value), max_items=len(value))
    return Objects(
        properties={name: only(member) for name, member in value.items()},
        required=dict.fromkeys(value, True),
        rules=(NO_OTHER_KEY,),
        declared=(((), tuple(value)),),
    )
