"""Reads Python's dialect, with Python's own parser.

`parse` keeps the meaning of `re`, which stop patterns have, but that POSIX classes are understood and set operations
refused. `parse_regex`, for a constraint, differs in two more ways. `\\d` is 0 to 9 only, since nobody who asks for
digits wants the model to pick Tibetan ones; `\\D` still excludes them all. And `\\p{...}`, `\\u{...}`, `\\x{...}`,
`\\z` and `(?<name>...)`, which other engines accept, are understood.
"""

import itertools
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from cachetools import LRUCache, cached

from structgen_grammars.errors import GrammarError, GrammarLimitError, UnsupportedSchemaError
from structgen_grammars.regex import assertions, brackets, charsets, lookaround, tree
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.tree import EMPTY, Anchor, Choice, Look, Node, Repeat, Sequence, Text
from structgen_grammars.schema.limits import Budget
from structgen_grammars.syntax.nodes import GrammarRule, Language

# These two go by the names that Python's parser gives.
_IRREGULAR = {
    "FAILURE": "look-around",  # An empty negative one
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional on a group",
    "ATOMIC_GROUP": "an atomic group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}
_ANCHORS = {  # The anchor, a flag that changes it, and what it is then
    "AT_BEGINNING_STRING": (Anchor.START, re.NOFLAG, Anchor.START),
    "AT_END_STRING": (Anchor.END, re.NOFLAG, Anchor.END),
    "AT_BEGINNING": (Anchor.START, re.MULTILINE, Anchor.LINE_START),
    "AT_END": (Anchor.END_BUT_FOR_NEWLINE, re.MULTILINE, Anchor.LINE_END),
    "AT_BOUNDARY": (Anchor.WORD_EDGE, re.ASCII, Anchor.ASCII_WORD_EDGE),
    "AT_NON_BOUNDARY": (Anchor.NOT_WORD_EDGE, re.ASCII, Anchor.NOT_ASCII_WORD_EDGE),
}
_LOOK_AROUND = {
    "START": "(?<!.)",
    "END": "(?!.)",
    "END_BUT_FOR_NEWLINE": r"(?![^\n]|\n.)",
    "LINE_START": r"(?<![^\n])",
    "LINE_END": r"(?![^\n])",
    "WORD_EDGE": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    # Before Python 3.14, `\B` is not found in an empty text.
    "NOT_WORD_EDGE": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)" + ("" if re.match(r"\B", "") else "(?:(?=.)|(?<=.))"),
}
_ESCAPE = r"\\[pP](?:\{[^}]*\}|\w)|\\[ux]\{[0-9a-fA-F]{1,8}\}|\\."
_POSIX = brackets.POSIX_CLASS.pattern
_MEMBER = re.compile(rf"{_ESCAPE}|-?{_POSIX}", re.DOTALL)
_ESCAPE_OR_CLASS = re.compile(rf"{_ESCAPE}|\[\^?\]?(?:{_POSIX}|\\.|[^\]\\])*+\]|\(\?<(?![=!])", re.DOTALL)
_MAX_DEPTH = 900  # Leaves room for a tag around it.
_EXTRA_STEPS = 1_400_000  # A schema may have many patterns, but this is the whole constraint.


@dataclass(frozen=True, eq=False, slots=True)
class Irregular(Node):
    """A part that no automaton can follow."""

    feature: str


@dataclass(frozen=True, eq=False, slots=True)
class PythonChar(Node):
    """A literal, class or dot as Python's parser gave it, with the flags in force there.

    It is not yet a set, since that of `(?i)[\\w.]` takes milliseconds to work out, and stop patterns, which are read
    in the server's own process, need only a test.
    """

    item: tuple[Any, Any]
    flags: int
    min_chars = 1

    @property
    def literal(self) -> str:
        """The character, if this is plain text."""
        return chr(self.item[1]) if self.item[0] is _parser.LITERAL else ""

    @property
    def listed(self) -> list[tuple[int, int]]:
        """The characters and ranges that are written out in it, as opposed to `\\w` and the like."""
        members = self.item[1] if self.item[0] is _parser.IN else [self.item]
        return [v if op is _parser.RANGE else (v, v) for op, v in members if op is _parser.RANGE or type(v) is int]

    def compile(self) -> re.Pattern[str]:
        """Python's own test for it."""
        return _compiler.compile(_parser.SubPattern(_parser.State(), [self.item]), self.flags)

    def resolve(self) -> Node:
        """The characters that a constraint allows here."""
        op, argument = self.item
        keeps_case = not self.flags & _parser.SRE_FLAG_IGNORECASE
        if op is _parser.LITERAL and argument < 0xD800 and keeps_case:
            return Text(chr(argument))
        if op is _parser.ANY:
            return tree.chars([] if self.flags & re.DOTALL else [(10, 10)], negated=True)
        members = argument if op is _parser.IN else []
        negated = op is _parser.NOT_LITERAL or (_parser.NEGATE, None) in members
        named = (self._category(value.name, negated) for kind, value in members if kind is _parser.CATEGORY)
        ranges = [*self.listed, *itertools.chain(*named)]
        if keeps_case:
            return tree.chars(ranges, negated)
        return tree.chars(charsets.fold_case(charsets.invert(ranges) if negated else ranges, self.compile()))

    def _category(self, name: str, negated: bool) -> CharSet:
        inverted, letter = "NOT" in name, name.rpartition("_")[2][0].lower()  # Such as CATEGORY_NOT_DIGIT
        chars = charsets.python_class(letter, bool(self.flags & re.ASCII) or (letter == "d" and inverted == negated))
        return charsets.invert(chars) if inverted else chars


def parse(pattern: str, extended: bool = False) -> Node:
    """The pattern's syntax tree. Raises what `re` does: re.error, OverflowError or ValueError."""
    translated = _ESCAPE_OR_CLASS.sub(partial(_translate, extended=extended), pattern)
    try:
        parsed = _parser.parse(translated)
    except re.error as error:  # Its position is one in the translated pattern.
        raise error if translated == pattern else re.error(error.msg) from None
    return _read_items(parsed, parsed.state.flags)


def irregular_feature(node: Node) -> str | None:
    """What the node is called in a refusal, if a stop cannot follow it."""
    return "look-around" if isinstance(node, Look) else node.feature if isinstance(node, Irregular) else None


def _read_items(items: Any, flags: int) -> Node:
    return Sequence(tuple([_read_item(item, flags) for item in items]))


def _read_item(item: tuple[Any, Any], flags: int) -> Node:
    match item[0].name, item[1]:
        case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY", _:
            return PythonChar(item, flags)
        case "BRANCH", (_, branches):
            return Choice(tuple([_read_items(branch, flags) for branch in branches]))
        case "SUBPATTERN", (_, added, removed, items):
            return Choice((_read_items(items, _compiler._combine_flags(flags, added, removed)),))
        case "MAX_REPEAT" | "MIN_REPEAT", (least, most, items):  # Greed does not change which texts match.
            return Repeat(_read_items(items, flags), least, None if most == _parser.MAXREPEAT else most)
        case "ASSERT" | "ASSERT_NOT" as name, (direction, items):
            return Look(_read_items(items, flags), direction < 0, name == "ASSERT_NOT")
        case "AT", where:
            anchor, flag, flagged = _ANCHORS[where.name]
            return flagged if flags & flag else anchor
    return Irregular(_IRREGULAR[item[0].name])


def parse_regex(pattern: str, may_intersect: bool = False) -> Node:
    """The texts that the pattern matches from start to end, as a tree for the back ends.

    With `may_intersect`, a pattern that opens by barring some text may become a Language, which only llguidance takes.
    """
    try:
        root = _simplify(parse(pattern, extended=True), at_start=True, at_end=True)
    except GrammarError:
        raise
    except (re.error, OverflowError, ValueError) as error:
        raise GrammarError(f"the regex is not valid: {error}") from None
    looks = [node for node in tree.walk(root) if isinstance(node, Look)]
    # For text that is wanted, llguidance would have to search far ahead at each step, and may give up in mid-output.
    only_bars = _opens_with_look(root) and all(look.negated and not look.behind for look in looks)
    if may_intersect and only_bars and (language := _as_language(root)):
        return language
    if looks:
        # As a rule, it is known to be a graph of shared parts, which must not be followed path by path.
        return GrammarRule("regex", lookaround.as_tree(lookaround.without_assertions(root, _MAX_DEPTH, _EXTRA_STEPS)))
    return root


def _opens_with_look(node: Node) -> bool:
    return _opens_with_look(node.children()[0]) if isinstance(node, Sequence | Repeat) else isinstance(node, Look)


def _as_language(root: Node) -> Node | None:
    """It needs no automaton, so neither a long repeat nor a long list of barred words makes it large."""
    with suppress(GrammarLimitError, RecursionError):
        if regex := assertions.whole_matches(root):
            example = Automata(Budget()).shortest_example(regex)
            return tree.NOTHING if example is None else Language(regex, example)
    return None


def _translate(match: re.Match[str], extended: bool) -> str:
    """An escape, a class or the start of a named group, in syntax that `re` has."""
    text = match[0]
    if text[0] == "[":
        if brackets.has_set_syntax(match.string, match.start()):
            raise ValueError(
                f"the class at position {match.start()} has a nested set or a set operation, which Python's dialect"
                " lacks; list its characters, with a backslash before each [, &, - or ~ among them"
            )
        return "[" + _MEMBER.sub(lambda member: _members(member, extended), text[1:])
    if not extended:
        return text
    return {"(?<": "(?P<", r"\z": r"\Z"}.get(text) or (f"[{_extended(text)}]" if len(text) > 2 else text)


def _members(match: re.Match[str], extended: bool) -> str:
    if not match[2]:
        return _extended(match[0]) if extended and len(match[0]) > 2 else match[0]
    chars = brackets.posix_class(match[2])
    return r"\-" * (match[0][0] == "-") + _spell(charsets.invert(chars) if match[1] else chars)


def _extended(escape: str) -> str:
    """The members of a class for an escape such as `\\p{Lu}` or `\\u{e9}`."""
    if escape[1] in "ux":
        return rf"\U{escape[3:-1]:0>8}"
    if (chars := charsets.unicode_property(escape)) is None:
        raise ValueError(f"{escape} is not a Unicode property")
    return _spell(chars)


def _spell(chars: CharSet) -> str:
    return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in chars) or r"\ud800"  # A class cannot be empty.


def _simplify(node: Node, at_start: bool, at_end: bool) -> Node:
    """`at_start` and `at_end` say whether the node is sure to touch those ends of the output."""
    match node:
        case PythonChar():
            return node.resolve() if node.item[0] is not _parser.IN else _resolve_class(node)
        case Sequence(items):
            consuming = [index for index, item in enumerate(items) if not isinstance(item, Anchor | Look)]
            consuming = consuming or [len(items), -1]
            starts = (at_start and index <= consuming[0] for index in range(len(items)))
            ends = (at_end and index >= consuming[-1] for index in range(len(items)))
            return tree.sequence(*map(_simplify, items, starts, ends))
        case Choice(items):
            return tree.choice(*(_simplify(item, at_start, at_end) for item in items))
        case Repeat(item, least, most):
            once = most in (0, 1)
            return tree.repeat(_simplify(item, at_start and once, at_end and once), least, most)
        case Anchor.START | Anchor.LINE_START if at_start:
            return EMPTY
        case Anchor.END | Anchor.LINE_END | Anchor.END_BUT_FOR_NEWLINE if at_end:
            return EMPTY
        case Anchor():
            return _as_look_around(node)
        case Look(body, behind, negated):
            return Look(_simplify(body, False, False), behind, negated)
        case Irregular("look-around"):
            return tree.NOTHING
    cause = f"the regex has {irregular_feature(node)}, which a mask cannot enforce"
    raise UnsupportedSchemaError(cause, hint="Rewrite it without.")


@cache
def _as_look_around(anchor: Anchor) -> Node:
    flags, pattern = "a" if "ASCII" in anchor.name else "u", _LOOK_AROUND[anchor.name.replace("ASCII_", "")]
    return _simplify(parse(f"(?s{flags}){pattern}"), False, False)


@cached(LRUCache(64), key=lambda node: (node.item[0], tuple(node.item[1]), node.flags), lock=threading.Lock())
def _resolve_class(node: PythonChar) -> Node:
    """A class such as `\\w` has hundreds of ranges, and a pattern may hold it thousands of times."""
    return node.resolve()
