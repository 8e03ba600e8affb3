"""Reads a schema's patterns: ECMA-262 over code points, with the lenient spellings of web browsers.

Pydantic passes on patterns written for Rust's regex crate or Python's `re`, so their syntax is read too. Those engines
differ from ECMA-262 on `\\d`, `\\w`, `\\s`, `.` and line ends. A pattern that shows itself to be theirs is read so that
all agree on each match: such a class has its fewest members where they are wanted, and its most where they are barred.
"""

import re
import unicodedata
from functools import cache, lru_cache
from typing import NamedTuple

from structgen_grammars.errors import InvalidSchemaError, UnsupportedSchemaError
from structgen_grammars.regex import brackets, charsets, properties
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.tree import REPEAT_SIGNS, Anchor, Chars, Choice, Look, Node, Repeat, group
from structgen_grammars.schema import limits

_CLASSES = {"d": charsets.DIGIT, "w": charsets.WORD, "s": charsets.SPACE}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8}
# The ways to hold: whether a word character is behind, and whether one is ahead. None is either.
_EDGES: dict[str, list[tuple[bool | None, bool | None]]] = {
    "b": [(False, True), (True, False)],
    "B": [(False, False), (True, True)],
    "b{start}": [(False, True)],
    "b{end}": [(True, False)],
    "b{start-half}": [(False, None)],
    "b{end-half}": [(None, False)],
}
_ASSERTION = re.compile(r"b\{(?:start|end)(?:-half)?\}|[bBAzZ]")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{ *(?=[0-9]|, *[0-9])([0-9]{0,99}) *(, *([0-9]{0,99}) *)?\})\??")
_GROUP_KIND = re.compile(r"\?(?:(<?)([=!])|:|(P?)<[^\W\d][\w.\[\]]*>)")
_FLAGS = re.compile(r"\?(?=[^:)])([aimsuxRU]*)(?:-([imsuxRU]+))?([:)])")
_OPENS_COMMENTS = re.compile(r"\(\?(#|[a-zA-Z]*x)")
_COMMENT = re.compile(r"(?:\(\?#[^)]*\))+")
_COMMENT_OR_SPACE = re.compile(r"(?:\(\?#[^)]*\)|\s|#.*)+")
_CODE = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|u\{([0-9a-fA-F]+)\}")
_FOREIGN_CODE = re.compile(r"U([0-9a-fA-F]{8})|[xU]\{([0-9a-fA-F]+)\}")
_OCTAL = re.compile(r"0[0-7]{0,2}|[1-3][0-7]{2}")
_NAMED = re.compile(r"N\{([^}]*)\}")
_PAIR = re.compile(r"u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})")
_PROPERTY = re.compile(r"([pP])(?:\{([^}]*)\}|([A-Za-z]))")
_CONTROL_LETTER = re.compile(r"c([a-zA-Z])")
_LISTED_BRACKET = re.compile(r"\](?:\\.|[^\[\]\\])*\]")  # As in `[^]]`, where ECMA-262 would leave a `]` over.
_SET = re.compile(r"\\[dDwWsSpP]")


class Reading(NamedTuple):
    """A pattern's syntax tree, and what kind of pattern it was."""

    root: Choice
    is_foreign: bool  # It has syntax that only Rust's or Python's dialect has.


@lru_cache(maxsize=256)
def parse(pattern: str) -> Reading:
    """Errors carry no pointer, which is the caller's to add."""
    if len(pattern) > limits.MAX_PATTERN_CHARS:
        raise limits.exceeded("the pattern is too long", "MAX_PATTERN_CHARS")
    reader = _EcmaReader(pattern)
    root = reader.alternatives(0)
    if reader.saw_foreign:
        root = _EcmaReader(pattern, foreign=True).alternatives(0)
    return Reading(root, reader.saw_foreign)


class _EcmaReader:
    def __init__(self, pattern: str, foreign: bool = False) -> None:
        self._pattern, self._foreign = pattern, foreign
        self._at = 0
        self._may_have_comments = bool(_OPENS_COMMENTS.search(pattern))
        self._flags: frozenset[str] = frozenset()
        self._barred = False  # Whether what is being read stands under an odd number of negations
        self.saw_foreign = False

    def alternatives(self, depth: int) -> Choice:
        """Read up to the closing parenthesis, or at depth 0 to the end."""
        self._check_depth(depth)
        branches: list[list[Node]] = [[]]
        self._skip_comments()
        while (char := self._next()) not in ("", ")"):
            if char == "|":
                branches.append([])
            elif node := self._atom(char, depth):
                branches[-1].append(self._quantified(node, depth))
            self._skip_comments()
        if (char == ")") != (depth > 0):
            raise self._invalid("a parenthesis has no partner")
        return group(*branches)

    def _atom(self, char: str, depth: int) -> Node | None:
        if char in "^$":
            if "m" in self._flags:
                return Look(Chars(self._within_line(not self._barred)), char == "^", negated=True)
            return Anchor.END if char == "$" else Anchor.START
        if char == "(":
            return self._parenthesised(depth)
        if char in "*+?":
            raise self._invalid(f"{char} has nothing to repeat")
        if char == "[":
            return Chars(self._class(depth))
        if char == ".":
            return Chars(charsets.ANY if "s" in self._flags else self._within_line(self._barred))
        if char == "\\" and (name := self._take(_ASSERTION)):
            return self._assertion(name[0])
        return Chars(self._members(self._character(char)))

    def _within_line(self, widest: bool) -> CharSet:
        if "R" in self._flags:
            return charsets.invert(charsets.of_text("\r\n"))
        return charsets.invert([(10, 10)]) if self._foreign and widest else charsets.DOT

    def _assertion(self, name: str) -> Node:
        self.saw_foreign |= name not in ("b", "B")
        if name not in _EDGES:
            return Anchor.START if name == "A" else Anchor.END
        words = {wanted: Chars(self._named_class("w", self._barred == wanted)) for wanted in (False, True)}
        ways = (zip((True, False), way, strict=True) for way in _EDGES[name])
        return group(*([Look(words[on], behind, not on) for behind, on in way if on is not None] for way in ways))

    def _parenthesised(self, depth: int) -> Node | None:
        """None if it only sets flags, which then hold to the end of the group around it."""
        outside = self._flags, self._barred
        if kind := self._take(_GROUP_KIND):
            self.saw_foreign |= bool(kind[3])
            self._barred ^= kind[2] == "!"
        elif flags := self._take(_FLAGS):
            self.saw_foreign = True
            added, removed = set(flags[1]), set(flags[2] or "")
            added |= {"a"} if "u" in removed else set()
            removed |= {"a"} if "u" in added else set()
            self._flags = (self._flags | added) - removed
            if flags[3] == ")":
                return None
        elif self._peek() == "?":
            found = self._pattern[self._at - 1 : self._at + 3]
            raise UnsupportedSchemaError(
                f"the group {found}... is not supported",
                hint="Write it without back-references, conditionals, atomic groups and unknown flags.",
            )
        body = self.alternatives(depth + 1)
        self._flags, self._barred = outside
        return Look(body, kind[1] == "<", kind[2] == "!") if kind and kind[2] else body

    def _quantified(self, node: Node, depth: int) -> Node:
        self._skip_comments()
        found = self._take(_QUANTIFIER)
        if not found:
            return node
        self._check_depth(depth)
        if self._peek() == "+":
            raise UnsupportedSchemaError("a possessive quantifier is not supported", hint="Remove the second +.")
        self.saw_foreign |= isinstance(node, Repeat) or " " in found[0] or found[2] == ""
        if found[1]:
            return self._quantified(Repeat(node, *REPEAT_SIGNS[found[1]]), depth + 1)
        least = int(found[2] or 0)
        most = int(found[4]) if found[4] else None if found[3] else least
        if most is not None and most < least:
            raise self._invalid("the numbers of a repeat are out of order")
        # Schemas write the largest 32-bit integer, or more, to mean no limit.
        most = most if most is not None and most < max(least + 1, 2**31 - 1) else None
        return self._quantified(Repeat(node, least, most), depth + 1)

    def _class(self, depth: int, has_sets: bool = False) -> CharSet:
        self._check_depth(depth)
        try:
            has_sets = has_sets or brackets.has_set_syntax(self._pattern, self._at - 1)
        except ValueError as error:
            raise self._invalid(str(error)) from None
        negated = self._peek() == "^"
        self._at += negated
        self._barred ^= negated
        listed: CharSet = ()
        if self._peek() == "]" and (has_sets or self._foreign or _LISTED_BRACKET.match(self._pattern, self._at)):
            self.saw_foreign, listed = True, charsets.of_text(self._next())
        chars, beside_set = self._operand(depth, has_sets)
        chars = charsets.union([chars, listed]) if listed else chars
        while (operator := self._pattern[self._at : self._at + 2]) in brackets.OPERATORS:
            self._at += 2
            is_nested = self._peek() == "["
            beside_set |= bool(_SET.match(self._pattern, self._at))
            self._barred ^= operator == "--"
            other = self._operand(depth, has_sets)[0]
            self._barred ^= operator == "--"
            if not is_nested and not (beside_set and charsets.common(chars, other)):
                raise UnsupportedSchemaError(
                    f"{operator} in a class is a set operation in some dialects, and plain characters in others",
                    hint=f"Write [[...]{operator}[...]] for the one, or put a backslash before each character.",
                )
            chars = _OPERATIONS[operator](chars, other)
        self._at += 1
        self._barred ^= negated
        self.saw_foreign |= has_sets
        return charsets.invert(chars) if negated else chars

    def _operand(self, depth: int, has_sets: bool) -> tuple[CharSet, bool]:
        """The members up to the end of a class or the next operator, and whether the last of them was a set."""
        ends = ("]", *brackets.OPERATORS) if has_sets else ("]",)
        sets: list[CharSet] = []
        first: int | CharSet = 0
        while not self._pattern.startswith(ends, self._at):
            first = self._member(depth, has_sets)
            if self._peek() != "-" or self._pattern.startswith(("-]", *ends), self._at):
                sets.append(self._members(first))
                continue
            self._at += 1
            last = self._member(depth, has_sets)
            if not (isinstance(first, int) and isinstance(last, int)):
                sets += map(self._members, (first, ord("-"), last))
            elif first <= last:
                sets.append(self._either_case(_span(first, last), self._barred))
            else:
                raise self._invalid("a range of characters is out of order")
        return charsets.union(sets), not isinstance(first, int)

    def _member(self, depth: int, has_sets: bool) -> int | CharSet:
        if posix := self._take(brackets.POSIX_CLASS):
            self.saw_foreign = True
            try:
                return self._perhaps_inverted(brackets.posix_class(posix[2]), bool(posix[1]))
            except ValueError as error:
                raise self._invalid(str(error)) from None
        char = self._next()
        if "x" in self._flags and char.isspace() and self._pattern[self._at - 2 : self._at + 1] != "[ ]":
            raise UnsupportedSchemaError(
                "under (?x), Rust skips a space in a class and Python keeps it", hint=r"Remove it, or write \x20."
            )
        return self._class(depth + 1, has_sets) if has_sets and char == "[" else self._character(char)

    def _character(self, char: str) -> int | CharSet:
        if not char:
            raise self._invalid("a [ is never closed")
        return self._escape() if char == "\\" else ord(char)

    def _escape(self) -> int | CharSet:
        if self._peek().isalnum() and (code := self._code_point()) is not None:
            if code > 0x10FFFF:
                raise self._invalid(f"there is no character {code:x}")
            return code
        if name := self._take(_PROPERTY):
            self.saw_foreign |= bool(name[3])
            if (chars := properties.characters(name[3] or name[2])) is None:
                raise self._invalid(f"{name[3] or name[2]!r} is not a Unicode property")
            return self._perhaps_inverted(chars, name[1] == "P")
        char = self._next()
        if not char:
            raise self._invalid("it ends in a backslash")
        if char in _CLASSES:
            return self._named_class(char, self._barred)
        if char in "DWS":
            return charsets.invert(self._named_class(char.lower(), not self._barred))
        if char in _CONTROLS:
            return _CONTROLS[char]
        if char == "a":
            self.saw_foreign = True
            return ord("\a")
        if char in "123456789k":
            raise UnsupportedSchemaError(
                f"the back-reference \\{char} is not a regular expression", hint="List the alternatives instead."
            )
        if char.isascii() and char.isalpha():  # Yet other dialects give these a meaning, so a guess would mislead.
            raise self._invalid(f"\\{char} is not an ECMA-262 escape")
        return ord(char)

    def _code_point(self) -> int | None:
        if pair := self._take(_PAIR):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(_CODE) or self._take(_FOREIGN_CODE):
            self.saw_foreign |= code.re is _FOREIGN_CODE
            return int("".join(code.groups("")), 16)
        if letter := self._take(_CONTROL_LETTER):
            return ord(letter[1]) % 32
        if octal := self._take(_OCTAL):
            self.saw_foreign |= octal[0] != "0"
            return int(octal[0], 8)
        if name := self._take(_NAMED):
            self.saw_foreign = True
            try:
                return ord(unicodedata.lookup(name[1]))
            except (KeyError, TypeError, UnicodeError):
                raise self._invalid(f"no character is named {name[1]!r}") from None
        return None

    def _named_class(self, letter: str, barred: bool) -> CharSet:
        if "a" in self._flags:
            return charsets.python_class(letter, True)
        if not self._foreign or not (barred or letter == "s" or "u" in self._flags):
            return _CLASSES[letter]
        return _unicode_class(letter, barred)

    def _members(self, item: int | CharSet) -> CharSet:
        return self._either_case(_span(item, item), self._barred) if isinstance(item, int) else item

    def _perhaps_inverted(self, chars: CharSet, inverted: bool) -> CharSet:
        chars = self._either_case(chars, self._barred != inverted)
        return charsets.invert(chars) if inverted else chars

    def _either_case(self, chars: CharSet, barred: bool) -> CharSet:
        return charsets.with_other_cases(chars, "a" in self._flags, barred) if "i" in self._flags else chars

    def _skip_comments(self) -> None:
        if self._may_have_comments and self._take(_COMMENT_OR_SPACE if "x" in self._flags else _COMMENT):
            self.saw_foreign = True

    def _check_depth(self, depth: int) -> None:
        if depth > limits.MAX_NESTING:
            raise limits.exceeded("the pattern's groups are nested too deeply", "MAX_NESTING")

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


@lru_cache(maxsize=1024)
def _span(first: int, last: int) -> CharSet:
    return charsets.of([(first, last)])


_OPERATIONS = {
    "&&": charsets.common,
    "--": charsets.without,
    "~~": lambda left, right: charsets.union([charsets.without(left, right), charsets.without(right, left)]),
}


@cache
def _unicode_class(letter: str, widest: bool) -> CharSet:
    """What either of Rust's and Python's `\\d`, `\\s` or `\\w` has, or else what both have."""
    names = {"d": ["Nd"], "s": ["White_Space"], "w": ["Alphabetic", "M", "Nd", "Pc", "Join_Control"]}[letter]
    rust = charsets.union(properties.characters(name) or () for name in names)
    python = charsets.python_class(letter, False)
    if widest:
        return charsets.union([rust, python, _CLASSES[letter]])
    return charsets.common(rust, _CLASSES["s"] if letter == "s" else python)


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
