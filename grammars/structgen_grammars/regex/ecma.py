"""Reads ECMA-262 patterns. Characters are code points, and the lenient spellings of web browsers are read too."""

import re

from structgen_grammars.errors import InvalidSchemaError, UnsupportedSchemaError
from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.tree import REPEAT_SIGNS, Anchor, Chars, Choice, Look, Node, Repeat, group
from structgen_grammars.schema import limits

_CLASSES = {"d": charsets.DIGIT, "w": charsets.WORD, "s": charsets.SPACE}
_CLASSES |= {letter.upper(): charsets.invert(chars) for letter, chars in _CLASSES.items()}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8, "0": 0}
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]{1,99})(,([0-9]{0,99}))?\})\??")
_GROUP_KIND = re.compile(r"\?(?:(<?)([=!])|:|P?<[^\W\d]\w*>)")
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{0*(10[0-9a-fA-F]{4}|[0-9a-fA-F]{1,5})\}")
_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_PROPERTY = re.compile(r"[pP]\{([^}]*)\}")
_PROPERTY_NAME = re.compile(r"\w+(=\w+)?")
_CONTROL_LETTER = re.compile(r"c([a-zA-Z])")


def parse(pattern: str) -> Choice:
    """The pattern's syntax tree. Errors carry no pointer, which is the caller's to add."""
    if len(pattern) > limits.MAX_PATTERN_CHARS:
        raise limits.exceeded("the pattern is too long", "MAX_PATTERN_CHARS")
    return _EcmaReader(pattern).alternatives(0)


class _EcmaReader:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._at = 0

    def alternatives(self, depth: int) -> Choice:
        """Read up to the closing parenthesis, or at depth 0 to the end."""
        if depth > limits.MAX_NESTING:
            raise limits.exceeded("the pattern's groups are nested too deeply", "MAX_NESTING")
        branches: list[list[Node]] = [[]]
        while (char := self._next()) not in ("", ")"):
            if char == "|":
                branches.append([])
            else:
                branches[-1].append(self._quantified(self._atom(char, depth)))
        if (char == ")") != (depth > 0):
            raise self._invalid("a parenthesis has no partner")
        return group(*branches)

    def _atom(self, char: str, depth: int) -> Node:
        if char in "^$":
            return Anchor.END if char == "$" else Anchor.START
        if char == "(":
            return self._parenthesised(depth)
        if char in "*+?":
            raise self._invalid(f"{char} has nothing to repeat")
        if char == "\\" and self._peek() in ("b", "B"):
            return _word_boundary(self._next() == "B")
        if char == "[":
            return Chars(self._class())
        return Chars(charsets.DOT if char == "." else charsets.of(_ranges(self._character(char))))

    def _parenthesised(self, depth: int) -> Node:
        kind = self._take(_GROUP_KIND)
        if not kind and self._peek() == "?":
            raise UnsupportedSchemaError(
                "inline flags and other (?...) extensions are not supported", hint="Write [aA] for either case."
            )
        body = self.alternatives(depth + 1)
        return Look(body, kind[1] == "<", kind[2] == "!") if kind and kind[2] else body

    def _quantified(self, node: Node) -> Node:
        found = self._take(_QUANTIFIER)
        if not found:
            return node
        if found[1]:
            return Repeat(node, *REPEAT_SIGNS[found[1]])
        least = int(found[2])
        most = int(found[4]) if found[4] else None if found[3] else least
        if most is not None and most < least:
            raise self._invalid("the numbers of a repeat are out of order")
        # Schemas write the largest 32-bit integer, or more, to mean no limit.
        return Repeat(node, least, most if most is not None and most < max(least + 1, 2**31 - 1) else None)

    def _class(self) -> CharSet:
        negated = self._peek() == "^"
        self._at += negated
        ranges: list[tuple[int, int]] = []
        while (char := self._next()) != "]":
            first = self._character(char)
            if self._peek() != "-" or self._pattern.startswith("-]", self._at):
                ranges += _ranges(first)
                continue
            self._at += 1
            last = self._character(self._next())
            if not (isinstance(first, int) and isinstance(last, int)):
                ranges += (*_ranges(first), *_ranges(ord("-")), *_ranges(last))
            elif first <= last:
                ranges.append((first, last))
            else:
                raise self._invalid("a range of characters is out of order")
        return charsets.invert(ranges) if negated else charsets.of(ranges)

    def _character(self, char: str) -> int | CharSet:
        if not char:
            raise self._invalid("a [ is never closed")
        return self._escape() if char == "\\" else ord(char)

    def _escape(self) -> int | CharSet:
        if pair := self._take(_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(_CODE):
            return int(code[1] or code[2] or code[3], 16)
        if letter := self._take(_CONTROL_LETTER):
            return ord(letter[1]) % 32
        if name := self._take(_PROPERTY):
            chars = charsets.unicode_property("\\" + name[0]) if _PROPERTY_NAME.fullmatch(name[1]) else None
            if chars is None:
                raise self._invalid(f"{name[1]!r} is not a Unicode property")
            return chars
        char = self._next()
        if char in _CLASSES:
            return _CLASSES[char]
        if char in _CONTROLS:
            return _CONTROLS[char]
        if not char:
            raise self._invalid("it ends in a backslash")
        if char in "123456789k":
            raise UnsupportedSchemaError(
                f"the back-reference \\{char} is not a regular expression", hint="List the alternatives instead."
            )
        if char.isascii() and char.isalpha():  # Other dialects give these a meaning, so a guess would mislead.
            raise self._invalid(f"\\{char} is not an ECMA-262 escape")
        return ord(char)

    def _peek(self) -> str:
        return self._pattern[self._at : self._at + 1]

    def _next(self) -> str:
        char = self._peek()
        self._at += len(char)
        return char

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        found = syntax.match(self._pattern, self._at)
        if found:
            self._at = found.end()
        return found

    def _invalid(self, fault: str) -> InvalidSchemaError:
        return InvalidSchemaError(f"the pattern is not a regular expression: {fault}, at character {self._at}")


def _ranges(item: int | CharSet) -> CharSet:
    return ((item, item),) if isinstance(item, int) else item


def _word_boundary(negated: bool) -> Choice:
    word = Chars(charsets.WORD)
    return group(*((Look(word, True, left), Look(word, False, left == negated)) for left in (False, True)))


def spell(node: Node) -> str:
    """A tree that `parse` gave, in syntax that every engine reads alike."""
    match node:
        case Chars(chars):
            return charsets.spell(chars, lambda code: rf"\u{{{code:x}}}") if chars else r"[^\s\S]"
        case Choice(branches):
            return f"(?:{'|'.join(map(spell, branches))})"
        case Repeat(item, least, _) if _is_assertion(item):
            return spell(item) if least else ""
        case Repeat(item, least, most):
            return f"(?:{spell(item)}){{{least},{'' if most is None else most}}}"
        case Look(body, behind, negated):
            return f"(?{'<' * behind}{'!' if negated else '='}{spell(body)})"
        case Anchor():
            return "$" if node is Anchor.END else "^"
    return "".join(map(spell, node.children()))


def _is_assertion(node: Node) -> bool:
    """Whether the node matches no character, so that repeating it changes nothing."""
    return not isinstance(node, Chars) and all(map(_is_assertion, node.children()))
