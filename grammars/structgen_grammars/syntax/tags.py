"""Reads a structural tag, in the legacy form or as a format.

Free text needs to know what ends it, so each format is read with `until`: the strings that may follow it, which are
the enclosing tag's ends or the next fixed text.
"""

import json
from collections.abc import Callable
from typing import Any

from structgen_grammars.errors import GrammarError, UnsupportedSchemaError
from structgen_grammars.regex.python import parse_regex
from structgen_grammars.regex.tree import Choice, Node, Sequence, Text, choice, one_of, repeat, sequence, walk
from structgen_grammars.schema.limits import MAX_WHITESPACE
from structgen_grammars.schema.styles.table import BLANKS, style_named
from structgen_grammars.syntax.ebnf import parse_ebnf
from structgen_grammars.syntax.fields import Fields
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json

Until = tuple[str, ...]
_Tag = tuple[str, Node]  # Its `begin`, and the whole of it.


def parse_structural_tag(value: Any) -> Node:
    """The texts that the tag admits."""
    fields = Fields(value, "#")
    if fields.take("type", str, default="structural_tag") != "structural_tag":
        raise fields.error("type", 'must be "structural_tag"')
    if "structures" in fields:
        result = _triggered(fields, [_structure(structure) for structure in fields.children("structures")], ())
    else:
        result = _format(fields.child("format"), ())
    fields.finish()
    return result


def _format(fields: Fields, until: Until) -> Node:
    name = fields.take("type", str)
    if name not in _FORMATS:
        cause, hint = f"the format type {name!r} is not supported", f"Use one of {', '.join(_FORMATS)}."
        raise UnsupportedSchemaError(cause, f"{fields.pointer}/type", "type", hint)
    result = _FORMATS[name](fields, until)
    fields.finish()
    return result


def _embedded(fields: Fields, key: str, parse: Callable[[str], Node]) -> Node:
    text = fields.take(key, str)
    try:
        return parse(text)
    except GrammarError as error:
        raise error.inside(f"{fields.pointer}/{key}") from None


def _json(fields: Fields, key: str, style: str = "json") -> Node:
    value = Json(json.dumps(fields.take(key, dict, bool)), f"{fields.pointer}/{key}", style)
    if style == "json" or not style_named(style, f"{fields.pointer}/style").is_markup:
        return value
    return sequence(value, repeat(one_of(BLANKS), 0, MAX_WHITESPACE))  # The gap after the last element


def _any_text(fields: Fields, until: Until) -> Node:
    return FreeText(fields.strings("excludes", ()) + until, until)


def _sequence(fields: Fields, until: Until) -> Node:
    """Free text that comes before a schema or grammar ends where the next fixed text first occurs."""
    items: list[Node] = []
    before_span = False
    for element in reversed(fields.children("elements")):
        items.append(_format(element, until + (_openings(items[-1]) if before_span else ())))
        before_span = before_span or any(isinstance(node, Json | GrammarRule) for node in walk(items[-1]))
    return sequence(*reversed(items))


def _openings(node: Node) -> Until:
    match node:
        case Text(value) if value:
            return (value,)
        case Sequence(items):
            return _openings(items[0])
        case Choice(items):
            return tuple(text for item in items for text in _openings(item))
    return ()


def _repeat(fields: Fields, until: Until) -> Node:
    least, most = fields.take("min", int), fields.take("max", int)
    if least < 0:
        raise fields.error("min", "must not be negative")
    if most != -1 and most < least:
        raise fields.error("max", "must be at least min, or -1 for no limit")
    return repeat(_format(fields.child("content"), until), least, None if most == -1 else most)


def _delimited(fields: Fields, content: Callable[[Until], Node]) -> _Tag:
    begin, end = fields.take("begin", str), fields.take("end", str, list)
    ends = [end] if isinstance(end, str) else end
    if not ends or not all(isinstance(text, str) for text in ends):
        raise fields.error("end", "must be a string or a list of at least one string")
    closing = choice(*(Text(text, marker=True) for text in ends))
    return begin, sequence(Text(begin, marker=True), content(tuple(filter(None, ends))), closing)


def _structure(fields: Fields) -> _Tag:
    tag = _delimited(fields, lambda _: _json(fields, "schema"))
    fields.finish()
    return tag


def _tag(fields: Fields) -> _Tag:
    if fields.take("type", str, default="tag") != "tag":
        raise fields.error("type", 'must be "tag"')
    tag = _delimited(fields, lambda ends: _format(fields.child("content"), ends))
    fields.finish()
    return tag


def _tags(fields: Fields) -> list[_Tag]:
    return [_tag(tag) for tag in fields.children("tags")]


def _triggered(fields: Fields, tags: list[_Tag], until: Until) -> Node:
    triggers = fields.strings("triggers")
    for begin, _ in tags:
        if not begin.startswith(triggers):
            raise fields.error("triggers", f"no trigger is a prefix of the begin {begin!r}, so it could never be used")
    excludes = fields.strings("excludes", ()) + triggers + until
    call, rest = choice(*(tag for _, tag in tags)), FreeText(excludes, until)
    text_then_call = sequence(FreeText(excludes, triggers), call)
    at_least_one, stop_after_first = _flags(fields)
    if stop_after_first:
        return call if at_least_one else choice(text_then_call, rest)
    return sequence(*([call] if at_least_one else []), repeat(text_then_call), rest)


def _separated(fields: Fields, until: Until) -> Node:
    call, separator = choice(*(tag for _, tag in _tags(fields))), Text(fields.take("separator", str), marker=True)
    at_least_one, stop_after_first = _flags(fields)
    calls = call if stop_after_first else sequence(call, repeat(sequence(separator, call)))
    return calls if at_least_one else repeat(calls, 0, 1)


def _flags(fields: Fields) -> tuple[bool, bool]:
    return fields.take("at_least_one", bool, default=False), fields.take("stop_after_first", bool, default=False)


_FORMATS: dict[str, Callable[[Fields, Until], Node]] = {
    "const_string": lambda fields, _: Text(fields.take("value", str), marker=True),
    "regex": lambda fields, _: _embedded(fields, "pattern", parse_regex),
    "grammar": lambda fields, _: _embedded(fields, "grammar", parse_ebnf),
    "json_schema": lambda fields, _: _json(fields, "json_schema", fields.take("style", str, default="json")),
    "qwen_xml_parameter": lambda fields, _: _json(fields, "json_schema", "qwen_xml"),
    "any_text": _any_text,
    "sequence": _sequence,
    "or": lambda fields, until: choice(*(_format(element, until) for element in fields.children("elements"))),
    "optional": lambda fields, until: repeat(_format(fields.child("content"), until), 0, 1),
    "star": lambda fields, until: repeat(_format(fields.child("content"), until)),
    "plus": lambda fields, until: repeat(_format(fields.child("content"), until), 1),
    "repeat": _repeat,
    "tag": lambda fields, _: _tag(fields)[1],
    "triggered_tags": lambda fields, until: _triggered(fields, _tags(fields), until),
    "tags_with_separator": _separated,
}
