"""The final check of a finished text, by jsonschema-rs, which shares no logic with the grammar or the guard."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import jsonschema_rs

from structgen_grammars.errors import InvalidSchemaError
from structgen_grammars.regex import ecma
from structgen_grammars.schema.ir.formats import FORMATS
from structgen_grammars.schema.ir.shapes import Quoting
from structgen_grammars.schema.mentions import place_quotes
from structgen_grammars.schema.read.atoms import Keywords
from structgen_grammars.schema.read.document import Place, SchemaDocument
from structgen_grammars.schema.read.keywords import REFERENCES, SCHEMA_LISTS, SCHEMA_MAPS, SCHEMA_VALUES
from structgen_grammars.schema.source import Source, Span

_VERBATIM = "x-verbatim"
# jsonschema-rs reports where a title applied, but not where our own keyword did. So each use of that gets a title.
_TITLES: dict[Quoting, str] = {True: "verbatim", "words": "verbatim words"}
_READ_OTHERWISE = re.compile(r"\\[bB<>]")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")  # Without it, a pattern is matched in linear time.
_GAVE_UP = jsonschema_rs.ValidationErrorKind.BacktrackLimitExceeded
_source: ContextVar[Source] = ContextVar("source")


class Validator:
    """Checks texts against one schema, which the compiler must have found well formed. Thread-safe."""

    def __init__(self, schema_text: str) -> None:
        rewriter = _Rewriter(SchemaDocument(schema_text))
        schema, self._patterns = rewriter.schema(), rewriter.patterns
        try:
            self._native = jsonschema_rs.Draft202012Validator(
                schema, validate_formats=True, keywords={_VERBATIM: _VerbatimKeyword}
            )
        except ValueError as error:
            raise InvalidSchemaError(str(error).partition("\n")[0], "#") from None

    def accepts(self, text: str, source: str | None = None) -> bool:
        """Whether the text is known to be valid."""
        return self.verdict(text, source) is True

    def verdict(self, text: str, source: str | None = None) -> bool | None:
        """Whether the text is one JSON value, with finite numbers and no repeated key, that satisfies the schema.

        None if that cannot be told: the value is too deep, an integer too long, or a pattern backtracks too much.
        """
        token = _source.set(Source(source or ""))
        try:
            value = parse_json(text)
            return self._native.is_valid(value) or (None if self._gave_up_on(value) else False)
        except (json.JSONDecodeError, _NotJsonError, UnicodeError):
            return False
        except (ValueError, RecursionError):
            return None
        finally:
            _source.reset(token)

    def faults(self, value: Any, source: str | None = None) -> list[jsonschema_rs.ValidationError]:
        """What is wrong with a value."""
        token = _source.set(Source(source or ""))
        try:
            return list(self._native.iter_errors(value))
        finally:
            _source.reset(token)

    def source_spans(self, text: str, source: str) -> dict[str, Span]:
        """By JSON pointer, where in the source each verbatim string of a valid text was taken from."""
        token = _source.set(Source(source))
        try:
            value = parse_json(text)
            quotings: dict[str, Quoting] = {}
            for entry in self._native.evaluate(value).annotations():
                # Where both kinds hold, the span must be the exact one.
                if (quoting := _marked(entry["annotations"])) and quotings.get(entry["instanceLocation"]) is not True:
                    quotings[entry["instanceLocation"]] = quoting
            return place_quotes(value, quotings, _source.get())
        except (ValueError, RecursionError):
            return {}
        finally:
            _source.reset(token)

    def _gave_up_on(self, value: Any) -> bool:
        """jsonschema-rs counts a search that it gives up as a mismatch, and says so only where nothing encloses it."""
        for pattern in filter(_LOOK_AROUND.search, self._patterns):
            alone = jsonschema_rs.Draft202012Validator({"pattern": pattern})
            errors = (error for string in _strings(value) for error in alone.iter_errors(string))
            if any(isinstance(error.kind, _GAVE_UP) for error in errors):
                return True
        return False


class _NotJsonError(ValueError):
    """Python's reader takes it, but it has no one meaning as JSON."""


class _VerbatimKeyword:
    def __init__(self, parent_schema: Any, value: Quoting, schema_path: Any) -> None:
        """jsonschema-rs passes these. The keyword is only kept where it is not false."""
        self._quoting = value

    def validate(self, instance: Any) -> None:
        if isinstance(instance, str) and instance not in _source.get().pieces(self._quoting):
            raise ValueError("not a piece of the source")


def _marked(annotations: Any) -> Quoting:
    title = annotations.get("title") if isinstance(annotations, dict) else annotations
    return next((quoting for quoting, mark in _TITLES.items() if title == mark), False)


def _strings(value: Any) -> Iterator[str]:
    """Keys too."""
    parts = [value]
    for part in parts:
        if isinstance(part, str):
            yield part
        elif isinstance(part, dict | list):
            parts += [*part, *part.values()] if isinstance(part, dict) else part


def parse_json(text: str, number: type[float] = float) -> Any:
    finite = partial(_finite, number)
    return json.loads(text, object_pairs_hook=_distinct, parse_float=finite, parse_constant=finite)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _NotJsonError("a key is repeated")
    return members


def _finite(number: type[float], text: str) -> float:
    if not math.isfinite(value := number(text)):
        raise _NotJsonError("a number is not finite")
    return value


class _Rewriter:
    """Restates a document in draft 2020-12, with each reference's target under $defs and no annotations."""

    def __init__(self, document: SchemaDocument) -> None:
        self.patterns: set[str] = set()
        self._document = document
        self._names: dict[object, str] = {}
        self._targets: list[Place] = []

    def schema(self) -> dict[str, Any]:
        root = self._reference(self._document.root)
        return {**root, "$defs": {str(number): self._rewrite(place) for number, place in enumerate(self._targets)}}

    def _reference(self, place: Place) -> dict[str, str]:
        if place.identity not in self._names:
            self._names[place.identity] = f"#/$defs/{len(self._targets)}"
            self._targets.append(place)
        return {"$ref": self._names[place.identity]}

    def _rewrite(self, place: Place) -> Any:
        if not isinstance(place.schema, dict):
            return place.schema
        keywords = Keywords(place, self._document)
        schema = {keyword: self._value(keywords, keyword) for keyword in keywords.values if keyword not in REFERENCES}
        if followed := [keywords.followed(keyword) for keyword in REFERENCES if keyword in keywords.values]:
            schema["allOf"] = [*schema.get("allOf", ()), *map(self._reference, followed)]
        if quoting := schema.pop(_VERBATIM, False):
            schema |= {_VERBATIM: quoting, "title": _TITLES[quoting]}
        if schema.get("format") not in FORMATS:
            schema.pop("format", None)
        return schema

    def _value(self, keywords: Keywords, keyword: str) -> Any:
        value = keywords.values[keyword]
        if keyword in SCHEMA_VALUES:
            return self._rewrite(keywords.child(keyword))
        if keyword in SCHEMA_LISTS:
            return list(map(self._rewrite, keywords.children(keyword)))
        if keyword in SCHEMA_MAPS:
            spell = self._pattern if keyword == "patternProperties" else str
            return {spell(name): self._rewrite(place) for name, place in keywords.named_children(keyword).items()}
        if keyword == "dependentRequired":  # jsonschema-rs refuses a name that is listed twice.
            return {name: list(dict.fromkeys(names)) for name, names in value.items()}
        if keyword in ("required", "type") and isinstance(value, list):
            return list(dict.fromkeys(value))
        return self._pattern(value) if keyword == "pattern" else value

    def _pattern(self, pattern: str) -> str:
        self.patterns.add(portable := _portable(pattern))
        return portable


def _portable(pattern: str) -> str:
    """The pattern itself, unless jsonschema-rs would refuse its spelling or might read it otherwise."""
    root, is_foreign = ecma.parse(pattern)
    if not is_foreign and not _READ_OTHERWISE.search(pattern):
        with suppress(ValueError):
            jsonschema_rs.Draft202012Validator({"pattern": pattern})
            return pattern
    return ecma.spell(root)
