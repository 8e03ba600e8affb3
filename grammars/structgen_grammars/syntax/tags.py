"""Reads a structural tag, in the legacy form or as a format.

Free text and free tokens stop at the end of the nearest tag around them, so each format is read with that `until`.
Before a schema or grammar, free text also stops at the fixed text that follows it.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from structgen_grammars.errors import GrammarError, UnsupportedSchemaError
from structgen_grammars.regex.python import parse_regex
from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence, Text, choice, one_of, repeat, sequence, walk
from structgen_grammars.schema.limits import MAX_WHITESPACE
from structgen_grammars.schema.styles.table import BLANKS, style_named
from structgen_grammars.syntax.ebnf import parse_ebnf
from structgen_grammars.syntax.fields import Fields
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json, Token


class Until(NamedTuple):
    texts: tuple[str, ...] = ()
    tokens: tuple[int | str, ...] = ()


class _Tag(NamedTuple):
    begin: str | Token
    whole: Node


def parse_structural_tag(value: Any) -> Node:
    """The texts that the tag admits."""
    fields = Fields(value, "#")
    if fields.take("type", str, default="structural_tag") != "structural_tag":
        raise fields.error("type", 'must be "structural_tag"')
    if "structures" in fields:
        result = _triggered(fields, [_structure(structure) for structure in fields.children("structures")], Until())
    else:
        result = _format(fields.child("format"), Until())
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


def _grammar(fields: Fields, until: Until) -> Node:
    """The notation is told from the text, whichever `syntax` is named."""
    if fields.take("syntax", str, default="ebnf") not in ("ebnf", "lark"):
        raise fields.error("syntax", 'must be "ebnf" or "lark"')
    return _embedded(fields, "grammar", parse_ebnf)


def _json(fields: Fields, key: str, style: str = "json") -> Node:
    schema_text, any_order = json.dumps(fields.take(key, dict, bool)), fields.take("any_order", bool, default=False)
    most = fields.take("max_whitespace_cnt", int, default=None)
    if most is not None and most < 1:
        raise fields.error("max_whitespace_cnt", "must be positive")
    most = most and min(most, MAX_WHITESPACE)
    value = Json(schema_text, f"{fields.pointer}/{key}", style, any_order, most, fields.strings("excludes", ()))
    if style == "json" or not style_named(style, f"{fields.pointer}/style").is_markup:
        return value
    return sequence(value, repeat(one_of(BLANKS), 0, most or MAX_WHITESPACE))  # The gap after the last element


def _any_text(fields: Fields, until: Until) -> Node:
    max_chars, max_tokens = (fields.count(key) for key in ("max_chars", "max_tokens"))
    limits = (math.inf if limit is None else limit for limit in (max_chars, max_tokens))
    return FreeText(fields.strings("excludes", ()) + until.texts, (), *limits)


def _token(fields: Fields, until: Until) -> Token:
    return Token((fields.take("token", int, str),), pointer=f"{fields.pointer}/token")


def _other_token(fields: Fields, also: tuple[int | str, ...]) -> Token:
    return Token(fields.tokens("exclude_tokens", ()) + also, negated=True, pointer=fields.pointer)


def _any_tokens(fields: Fields, until: Until) -> Node:
    """Its count may be of any size, since it is never unrolled."""
    other, most = _other_token(fields, until.tokens), fields.count("max_tokens")
    return Repeat(other, 0, most) if most else repeat(other, 0, most)


def _repeat(fields: Fields, until: Until) -> Node:
    least, most = fields.take("min", int), fields.take("max", int)
    if least < 0:
        raise fields.error("min", "must not be negative")
    if most != -1 and most < least:
        raise fields.error("max", "must be at least min, or -1 for no limit")
    return repeat(_format(fields.child("content"), until), least, None if most == -1 else most)


def _delimiter(fields: Fields, key: str, value: dict[str, Any]) -> Token:
    inner = Fields(value, f"{fields.pointer}/{key}")
    if inner.take("type", str, default="token") != "token":
        raise inner.error("type", 'must be "token"')
    token = _token(inner, Until())
    inner.finish()
    return token


def _delimited(fields: Fields, content: Callable[[Until], Node]) -> _Tag:
    begin, end = fields.take("begin", str, dict), fields.take("end", str, list, dict)
    opening = _delimiter(fields, "begin", begin) if isinstance(begin, dict) else Text(begin, marker=True)
    closing: Node
    if isinstance(end, dict):
        closing = _delimiter(fields, "end", end)
        until = Until(tokens=closing.tokens)
    else:
        ends = [end] if isinstance(end, str) else end
        if not ends or not all(isinstance(text, str) for text in ends):
            raise fields.error("end", "must be a string, a token or a list of at least one string")
        closing, until = choice(*(Text(text, marker=True) for text in ends)), Until(tuple(filter(None, ends)))
    whole = sequence(opening, content(until), closing)
    fields.finish()
    return _Tag(opening if isinstance(opening, Token) else begin, whole)


def _structure(fields: Fields) -> _Tag:
    return _delimited(fields, lambda _: _json(fields, "schema"))


def _tag(fields: Fields) -> _Tag:
    if fields.take("type", str, default="tag") != "tag":
        raise fields.error("type", 'must be "tag"')
    return _delimited(fields, lambda until: _format(fields.child("content"), until))


def _tags(fields: Fields) -> list[_Tag]:
    return [_tag(tag) for tag in fields.children("tags")]


def _triggered(fields: Fields, tags: list[_Tag], until: Until) -> Node:
    triggers, calls = fields.strings("triggers"), []
    for begin, whole in tags:
        if isinstance(begin, Token):
            raise GrammarError(
                "a trigger that is text cannot begin a token", begin.pointer, hint="Use token_triggered_tags."
            )
        if not begin.startswith(triggers):
            raise fields.error("triggers", f"no trigger is a prefix of the begin {begin!r}, so it could never be used")
        calls.append((next(filter(begin.startswith, triggers)), whole))
    excludes = fields.strings("excludes", ()) + triggers + until.texts
    return _with_flags(fields, tags, _text_then_call(excludes, calls), FreeText(excludes))


def _token_triggered(fields: Fields, until: Until) -> Node:
    triggers, tags = fields.tokens("trigger_tokens"), _tags(fields)
    begins: tuple[int | str, ...] = ()
    for index, (begin, _) in enumerate(tags):
        if not isinstance(begin, Token):
            raise GrammarError("must be a token", f"{fields.pointer}/tags/{index}/begin", hint="Use triggered_tags.")
        if all(type(trigger) is type(begin.tokens[0]) and trigger != begin.tokens[0] for trigger in triggers):
            raise fields.error("trigger_tokens", f"lacks the begin {begin.tokens[0]!r}, so that could never be used")
        begins += begin.tokens
    free = repeat(_other_token(fields, triggers + begins + until.tokens))
    return _with_flags(fields, tags, sequence(free, choice(*(tag.whole for tag in tags))), free)


def _with_flags(fields: Fields, tags: list[_Tag], free_then_call: Node, free: Node) -> Node:
    at_least_one, stop_after_first = _flags(fields)
    if not at_least_one:
        return _dispatching(free_then_call, free, loop=not stop_after_first)
    call = choice(*(tag.whole for tag in tags))
    return call if stop_after_first else sequence(call, _dispatching(free_then_call, free, loop=True))


def _dispatching(free_then_call: Node, free: Node, *, loop: bool) -> Node:
    return sequence(repeat(free_then_call), free) if loop else choice(free_then_call, free)


def _text_then_call(excludes: tuple[str, ...], calls: list[tuple[str, Node]]) -> Node:
    """Each call is given with its trigger. Those whose triggers bar the same endings share their free text."""
    by_trigger: dict[str, list[Node]] = defaultdict(list)
    for trigger, call in calls:
        by_trigger[trigger].append(call)
    groups: dict[tuple[str, ...], tuple[FreeText, list[Node]]] = {}
    for trigger, nodes in by_trigger.items():
        text = FreeText(excludes, (trigger,))
        groups.setdefault(text.barred_endings, (text, []))[1].extend(nodes)
    return choice(*(sequence(text, choice(*nodes)) for text, nodes in groups.values()))


def _dispatch(fields: Fields, until: Until) -> Node:
    rules = [(trigger, _format(content, until)) for trigger, content in fields.pairs("rules", str)]
    excludes = fields.strings("excludes", ()) + tuple(trigger for trigger, _ in rules)
    calls = [(trigger, sequence(Text(trigger, marker=True), content)) for trigger, content in rules]
    loop = fields.take("loop", bool, default=True)
    return _dispatching(_text_then_call(excludes, calls), FreeText(excludes), loop=loop)


def _token_dispatch(fields: Fields, until: Until) -> Node:
    rules = fields.pairs("rules", int, str)
    calls = [
        sequence(Token((trigger,), pointer=f"{fields.pointer}/rules/{index}/0"), _format(content, until))
        for index, (trigger, content) in enumerate(rules)
    ]
    free = repeat(_other_token(fields, tuple(trigger for trigger, _ in rules)))
    return _dispatching(sequence(free, choice(*calls)), free, loop=fields.take("loop", bool, default=True))


def _separated(fields: Fields, until: Until) -> Node:
    call, separator = choice(*(tag.whole for tag in _tags(fields))), Text(fields.take("separator", str), marker=True)
    at_least_one, stop_after_first = _flags(fields)
    calls = call if stop_after_first else sequence(call, repeat(sequence(separator, call)))
    return calls if at_least_one else repeat(calls, 0, 1)


def _flags(fields: Fields) -> tuple[bool, bool]:
    return fields.take("at_least_one", bool, default=False), fields.take("stop_after_first", bool, default=False)


def _sequence(fields: Fields, until: Until) -> Node:
    """Were free text to run past the text that announces a value, nothing would ever hold the model to that value."""
    items: list[Node] = []
    is_before_value = False
    for element in reversed(fields.children("elements")):
        stops = openings(items[-1]) if is_before_value else ()
        items.append(_format(element, until._replace(texts=until.texts + stops)))
        is_before_value = is_before_value or has_value(items[-1])
    return sequence(*reversed(items))


def has_value(node: Node) -> bool:
    """Whether a schema or grammar is a part of it."""
    return any(isinstance(part, Json | GrammarRule) for part in walk(node))


def openings(node: Node) -> tuple[str, ...]:
    """The fixed texts that it may open with."""
    match node:
        case Text(value) if value:
            return (value,)
        case Sequence([first, *_]):
            return openings(first)
        case Choice(items):
            return tuple(text for item in items for text in openings(item))
    return ()


_FORMATS: dict[str, Callable[[Fields, Until], Node]] = {
    "const_string": lambda fields, _: Text(fields.take("value", str), marker=True),
    "regex": lambda fields, _: _embedded(fields, "pattern", parse_regex),
    "grammar": _grammar,
    "json_schema": lambda fields, _: _json(fields, "json_schema", fields.take("style", str, default="json")),
    "qwen_xml_parameter": lambda fields, _: _json(fields, "json_schema", "qwen_xml"),
    "any_text": _any_text,
    "token": _token,
    "exclude_token": lambda fields, until: _other_token(fields, until.tokens),
    "any_tokens": _any_tokens,
    "sequence": _sequence,
    "or": lambda fields, until: choice(*(_format(element, until) for element in fields.children("elements"))),
    "optional": lambda fields, until: repeat(_format(fields.child("content"), until), 0, 1),
    "star": lambda fields, until: repeat(_format(fields.child("content"), until)),
    "plus": lambda fields, until: repeat(_format(fields.child("content"), until), 1),
    "repeat": _repeat,
    "tag": lambda fields, _: _tag(fields).whole,
    "triggered_tags": lambda fields, until: _triggered(fields, _tags(fields), until),
    "token_triggered_tags": _token_triggered,
    "tags_with_separator": _separated,
    "dispatch": _dispatch,
    "token_dispatch": _token_dispatch,
}
