"""Draws structural tags over a few characters, so that their parts often run into one another.

Each comes with its own account of what it matches, made of Python's `re`.
"""

import random
import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from structgen_grammars.syntax.tags import has_value, openings, parse_structural_tag

Format = dict[str, Any]

CHARS = 'ab1.t<>[]{}":,é'
_WORDS = ["a", "b", "ab", "aa", "1", ".", "t", "<", ">", "<a>", "[", "]", "{", '"', ",", '{"a":', "<m>"]
_CLASSES = ["[ab]", "[a-z]", "[0-9.]", "[^>]", r"[\s\S]", '[^"]', r"[\[\]1]", "[aé]"]
_BOOLEAN = {"type": "boolean"}
_RECORD = {"type": "object", "properties": {"a": _BOOLEAN}, "required": ["a"], "additionalProperties": False}
_VALUES = [  # A schema, a regex of its compact texts, and some of those
    (_BOOLEAN, "true|false", ["true", "false"]),
    ({"type": "integer", "minimum": 1, "maximum": 111}, "[1-9][0-9]?|10[0-9]|11[01]", ["1", "11", "111"]),
    ({"enum": [1, 1.1, "a"]}, r'1|1\.1|"a"', ["1", "1.1", '"a"']),
    ({"type": "string"}, r'"[^"\\]*"', ['""', '"a>"', '"{"']),
    (_RECORD, r'\{"a":(true|false)\}', ['{"a":true}']),
    ({"type": "array", "items": {"enum": [1, 11]}}, r"\[(11?(,11?)*)?\]", ["[]", "[1]", "[11,1]"]),
]
_NESTED = [  # A grammar, a rewriting that takes each of its texts and no other to a core, that core, and some texts
    ('root ::= "[" root* "]"', (r"(?<=.)\[\](?=.)", ""), "[]", ["[]", "[[][]]"]),
    ('root ::= root "a" | "<" root ">" | "b"', ("ba|<b>", "b"), "b", ["b", "<ba>a"]),
    ('root ::= ([ab]+ | "<" root ">")*', ("[ab]|<>", ""), "", ["", "a<b>", "<<>a>b"]),
]


class Drawn(NamedTuple):
    format: Format
    ends: Callable[[str, int], set[int]]  # Where in a text it may end, having begun at an index
    sample: Callable[[], str]  # Often a text that it matches


def matches(drawn: Drawn, text: str) -> bool:
    return len(text) in drawn.ends(text, 0)


class Drawer:
    def __init__(self, rng: random.Random) -> None:
        self._rng = rng

    def draw(self, size: int, until: tuple[str, ...] = ()) -> Drawn:
        """A format with about so many leaves, inside a tag that has the ends `until`."""
        rng = self._rng
        if size <= 1:
            return rng.choice([self._text, self._regex, self._value, self._value, self._free, self._grammar])(until)
        kind = rng.choice(["sequence"] * 5 + ["or", "or", "loop", "loop", "tag", "triggered", "dispatch"])
        if kind == "tag":
            return self._tag(size - 1, rng.choice(_WORDS))
        if kind in ("triggered", "dispatch"):
            return self._dispatching(size, until, kind)
        if kind == "loop":
            inner = self.draw(size - 1, until)
            name, least, most = rng.choice([("optional", 0, 1), ("star", 0, 99), ("plus", 1, 99), ("repeat", 2, 3)])
            counts = {"min": least, "max": most} if name == "repeat" else {}
            return self._repeat(inner, least, most)._replace(format={"type": name, "content": inner.format, **counts})
        cut = rng.randrange(1, size)
        last = self.draw(size - cut, until)
        node = parse_structural_tag({"format": last.format})
        stops = openings(node) if kind == "sequence" and has_value(node) else ()
        parts = [self.draw(cut, until + stops), last]
        _spell_out(stops, parts[0].format)
        joined = _sequence(*parts) if kind == "sequence" else self._either(*parts)
        return joined._replace(format={"type": kind, "elements": [part.format for part in parts]})

    def _noise(self) -> str:
        return "".join(self._rng.choices(_WORDS, k=self._rng.randrange(3)))

    def _text(self, until: tuple[str, ...]) -> Drawn:
        return _literal(self._rng.choice(_WORDS))

    def _pattern(self) -> tuple[str, str, Callable[[], str]]:
        """As a regex and in EBNF, with a source of texts."""
        rng = self._rng
        atoms = [(rng.choice(_CLASSES), rng.choice(["", "*", "+", "?", "{1,3}", "{0,14}"])) for _ in range(2)]
        atoms = atoms[: rng.randint(1, 2)]
        ebnf = " ".join(chars.replace(r"\s\S", r"\x00-\U0010ffff") + count for chars, count in atoms)

        def sample() -> str:
            pools = ((re.findall(chars, CHARS), 1 if count in "?" else 3) for chars, count in atoms)
            return "".join("".join(rng.choices(pool, k=rng.randint(1, most))) for pool, most in pools)

        return "".join(map("".join, atoms)), ebnf, sample

    def _regex(self, until: tuple[str, ...]) -> Drawn:
        pattern, _, sample = self._pattern()
        return _leaf({"type": "regex", "pattern": pattern}, re.compile(pattern).fullmatch, sample)

    def _grammar(self, until: tuple[str, ...]) -> Drawn:
        if self._rng.random() < 0.3:
            pattern, ebnf, sample = self._pattern()
            return _leaf({"type": "grammar", "grammar": f"root ::= {ebnf}"}, re.compile(pattern).fullmatch, sample)
        grammar, step, core, texts = self._rng.choice(_NESTED)

        def reduces(text: str) -> bool:
            while (shorter := re.sub(*step, text)) != text:
                text = shorter
            return text == core

        return _leaf({"type": "grammar", "grammar": grammar}, reduces, lambda: self._rng.choice(texts))

    def _value(self, until: tuple[str, ...]) -> Drawn:
        schema, pattern, texts = self._rng.choice(_VALUES)
        format_ = {"type": "json_schema", "json_schema": schema}
        return _leaf(format_, re.compile(pattern).fullmatch, lambda: self._rng.choice(texts))

    def _free(self, until: tuple[str, ...]) -> Drawn:
        excludes, most = self._rng.sample(_WORDS, self._rng.randrange(2)), self._rng.choice([None, None, None, 3])
        format_ = {"type": "any_text", "excludes": excludes, "max_chars": most}

        def fits(text: str) -> bool:
            return len(text) <= (most or len(text)) and not any(word in text for word in (*excludes, *until))

        return _leaf(format_, fits, self._noise)

    def _tag(self, size: int, begin: str) -> Drawn:
        ends = self._rng.sample(_WORDS, self._rng.choice([1, 1, 2]))
        content = self.draw(size, tuple(ends))
        whole = _sequence(_literal(begin), content, self._either(*map(_literal, ends)))
        return whole._replace(format={"type": "tag", "begin": begin, "content": content.format, "end": ends})

    def _dispatching(self, size: int, until: tuple[str, ...], kind: str) -> Drawn:
        rng = self._rng
        usable = [word for word in _WORDS if not any(word in end or end in word for end in until)]
        trigger, loop, at_least_one = rng.choice(usable), rng.random() < 0.6, False
        if kind == "dispatch":
            content, barred = self.draw(size - 1, until), (trigger,)
            call = _sequence(_literal(trigger), content)
            format_: Format = {"type": "dispatch", "rules": [[trigger, content.format]], "loop": loop}
        else:
            call, barred = self._tag(size - 1, trigger + rng.choice(["", "b"])), (trigger, *until)
            at_least_one = rng.random() < 0.3
            format_ = {"type": "triggered_tags", "triggers": [trigger], "tags": [call.format]}
            format_ |= {"at_least_one": at_least_one, "stop_after_first": not loop}
        free = _leaf({}, lambda text: not any(word in text for word in barred), self._noise)
        lead = _leaf({}, lambda text: not any(word in text + trigger[:-1] for word in barred), self._noise)
        if loop:
            whole = _sequence(*[call] * at_least_one, self._repeat(_sequence(lead, call), 0, 99), free)
        else:
            whole = call if at_least_one else self._either(_sequence(lead, call), free)
        return whole._replace(format=format_)

    def _either(self, *parts: Drawn) -> Drawn:
        def ends(text: str, start: int) -> set[int]:
            return set().union(*(part.ends(text, start) for part in parts))

        return Drawn({}, ends, lambda: self._rng.choice(parts).sample())

    def _repeat(self, inner: Drawn, least: int, most: int) -> Drawn:
        @cache
        def ends(text: str, start: int) -> set[int]:
            found, level = set(), {start}
            for count in range(min(most, least + len(text)) + 1):
                found |= level if count >= least else set()
                level = {end for index in level for end in inner.ends(text, index)}
            return found

        return Drawn({}, ends, lambda: "".join(inner.sample() for _ in range(self._rng.randint(least, min(most, 3)))))


def _spell_out(stops: tuple[str, ...], format_: Format) -> None:
    """Our free text ends at the fixed text before a value. xgrammar's does so only when told."""
    if format_["type"] in ("any_text", "triggered_tags"):
        format_["excludes"] = [*format_.get("excludes", ()), *stops]
    elif format_["type"] != "tag":
        rules = [content for _, content in format_.get("rules", ())]
        for inner in filter(None, [format_.get("content"), *format_.get("elements", ()), *rules]):
            _spell_out(stops, inner)


def _leaf(format_: Format, fits: Callable[[str], Any], sample: Callable[[], str]) -> Drawn:
    @cache
    def ends(text: str, start: int) -> set[int]:
        return {end for end in range(start, len(text) + 1) if fits(text[start:end])}

    return Drawn(format_, ends, sample)


def _literal(value: str) -> Drawn:
    return _leaf({"type": "const_string", "value": value}, value.__eq__, lambda: value)


def _sequence(*parts: Drawn) -> Drawn:
    def ends(text: str, start: int) -> set[int]:
        level = {start}
        for part in parts:
            level = {end for index in level for end in part.ends(text, index)}
        return level

    return Drawn({}, ends, lambda: "".join(part.sample() for part in parts))


def with_tokens(format_: Format, rng: random.Random) -> Format:
    """The format inside a token-level one. Only xgrammar can tell what that matches.

    Free tokens never stand right beside text, where xgrammar drops valid parses and lets one token be read twice.
    """
    first, last = {"type": "token", "token": rng.choice(["<m>", "a", "ab", ">"])}, {"type": "token", "token": "<n>"}
    barred = {"exclude_tokens": rng.sample(["b", "1"], rng.randrange(2))}
    tag = {"type": "tag", "begin": first, "content": format_, "end": last}
    free = tag | {"content": {"type": "any_tokens", "max_tokens": rng.choice([None, 2]), **barred}}
    closed = {"type": "sequence", "elements": [format_, last]}
    flags = {"at_least_one": rng.random() < 0.3, "stop_after_first": rng.random() < 0.3}
    options: list[Format] = [
        {"type": "sequence", "elements": [free, format_]},
        {"type": "sequence", "elements": [{"type": "exclude_token", **barred}, tag]},
        {"type": "token_triggered_tags", "trigger_tokens": [first["token"]], "tags": [tag], **barred, **flags},
        {"type": "token_dispatch", "rules": [[first["token"], closed]], "loop": rng.random() < 0.5, **barred},
    ]
    return rng.choice(options)
