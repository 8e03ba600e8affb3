"""Reads a grammar in Lark's notation, with what llguidance and vLLM add to it.

Lark splits a text into terminals by longest match. Here any split will do, but for what `lark_words` rules out.
"""

import json
import re
from collections.abc import Callable
from functools import partial

from structgen_grammars.errors import GrammarError, GrammarLimitError, UnsupportedSchemaError
from structgen_grammars.regex.python import parse_regex
from structgen_grammars.regex.tree import (
    EMPTY,
    NOTHING,
    REPEAT_SIGNS,
    Node,
    Text,
    chars,
    choice,
    repeat,
    sequence,
    walk,
)
from structgen_grammars.syntax import lark_terminals as terminals
from structgen_grammars.syntax.lark_words import keep_words_apart
from structgen_grammars.syntax.loops import finite_nodes, make_loops
from structgen_grammars.syntax.nodes import GrammarRule, Json, Token
from structgen_grammars.syntax.notation import NotationReader

_NAME = r"[A-Za-z_](?:\w|-(?!>))*+"
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_SLASHED = r"/(?:[^/\\]|\\.)++/"
_OPTIONS = rf"""\[(?:{_QUOTED}|{_SLASHED}|[^\[\]"'/\n])*+\]"""
_HEAD = re.compile(rf"[?!]{{0,2}}({_NAME})(\{{[\w\s,]*\}})?(?:\.-?\d+)?(?=(?:{_OPTIONS})?[ \t]*:(?!:?=))")
_DIRECTIVE = re.compile(r"%(?!json\b|regex\b|int_ranges\b|lark\b)(\w*)")
_IGNORES = re.compile(r"^[ \t]*%ignore\b", re.MULTILINE)
_REFERENCE = re.compile(_NAME)
_STRING = re.compile(rf"({_QUOTED})(i\b)?")
_RANGE = re.compile(rf"({_QUOTED})\s*\.\.\s*({_QUOTED})")
_REGEX = re.compile(rf"({_SLASHED})([imslux]*)", re.DOTALL)
_COUNT = re.compile(r"[*+?]|~\s*(\d{1,18})(?:\s*(\.\.)\s*(\d{1,18}))?|\{\s*(\d{0,18})\s*(?:(,)\s*(\d{0,18})\s*)?\}")
_ALIAS = re.compile(rf"->\s*({_NAME})")
_IMPORT = re.compile(r"([\w.]*)\.(\w+)(?![\w.]|[ \t]*\()|([\w.]+)[ \t]*\(([\w\s,]*)\)")
_INLINE = re.compile(rf"%\w+|@{_NAME}")
_ESCAPE = re.compile(r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U00(?:0[0-9A-Fa-f]|10)[0-9A-Fa-f]{4}|.)")
_ESCAPED = dict(zip("bfnrt\"'/\\", "\b\f\n\r\t\"'/\\", strict=True))


class LarkReader(NotationReader):
    """A rule or terminal runs until the next definition or directive."""

    LANGUAGE = "Lark"
    SPACE = re.compile(r"(?:\s+|\\[ \t\r]*\n|(?:#|//)[^\n]*)*")

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._ignorable: list[Node] = []
        self._ignored: Node = GrammarRule("", EMPTY) if _IGNORES.search(text) else EMPTY
        self._in_terminal = False
        self._uses: dict[Node, Node] = {}  # Each terminal in a rule with the ignored text after it, and without
        self._lazy: set[Node] = set()  # The regexes that have a lazy quantifier
        # Parts that are worked out once every name is defined, each with its place
        self._deferred: dict[Node, tuple[Callable[[], Node], int]] = {}

    def is_lark(self) -> bool:
        """Whether the text opens as Lark does, and GBNF cannot."""
        return bool(self._sees(_HEAD) or self._sees(_DIRECTIVE))

    def grammar(self) -> GrammarRule:
        """The texts that derive from `start` or, as in vLLM, from the first rule if none has that name."""
        defined = []
        while self._peek():
            if directive := self._take(_DIRECTIVE):
                self._directive(directive[1])
            else:
                defined.append(self._definition(self._define))
        self._check_defined()
        candidates = [rule for rule in defined if rule.name == "start"] + [r for r in defined if not r.name.isupper()]
        if not candidates:
            raise self._error("the grammar has no rule named 'start'")
        if isinstance(self._ignored, GrammarRule):
            self._ignored.body = repeat(choice(*self._ignorable))
        root = GrammarRule("", sequence(self._ignored, candidates[0]))
        for node in walk(root):
            if isinstance(node, GrammarRule) and node in self._deferred:
                work_out, self._last_position = self._deferred[node]
                node.body = work_out()
        self._check_ends(root)
        make_loops(root)
        if self._ignorable:
            try:
                root.body = keep_words_apart(candidates[0], self._uses, choice(*self._ignorable)) or root.body
            except GrammarLimitError:
                cause = "the Lark grammar's terminals take too much work to tell apart"
                raise GrammarLimitError(cause, hint="Use fewer or simpler ones, or no %ignore.") from None
        return root

    def _directive(self, name: str) -> None:
        if name == "import":
            self._import()
        elif name == "ignore":
            self._in_terminal = True
            self._ignorable.append(self._as_lexed(self._alternatives()))
        elif name in ("override", "extend"):
            self._definition(self._redefine, extend=name == "extend")
        elif name != "llguidance":
            raise self._unsupported(f"%{name}")
        elif options := self._json():
            raise self._unsupported(f"%llguidance {json.dumps(options)[:80]}", "Leave the options out.")

    def _import(self) -> None:
        if not (path := self._take(_IMPORT)):
            raise self._error("expected an import such as `%import common.WS`")
        if (path[1] or path[3]) != "common":
            raise self._unsupported(f"importing {path[0]}", "Only `common` can be imported; define the rest in place.")
        position, alias = self._last_position, path[2] and self._take(_ALIAS)
        self._last_position = position
        for name in re.findall(r"\w+", path[2] or path[4]):
            if name not in terminals.COMMON:
                raise self._error(f"`common` has no terminal {name!r}", f"It has {', '.join(terminals.COMMON)}.")
            if (rule := self._rule(alias[1] if alias else name)).name in self._undefined or alias:
                self._define(rule.name).body = parse_regex(terminals.COMMON[name])

    def _redefine(self, name: str) -> GrammarRule:
        if name not in self._rules or name in self._undefined:
            raise self._error(f"the rule {name!r} is not defined yet")
        return self._rules[name]

    def _definition(self, find: Callable[[str], GrammarRule], extend: bool = False) -> GrammarRule:
        if not (head := self._take(_HEAD)):
            raise self._error(f"expected a rule such as `start: ...`, found {self._peek()!r}")
        if head[2]:
            raise self._unsupported("a template", "Write the rule out for each use.")
        rule, self._in_terminal = find(head[1]), True
        suffix = self._options() if self._take_sign("[") else None
        self._expect(":")
        self._in_terminal, position = suffix is not None or rule.name.isupper(), head.start()
        body = self._alternatives()
        if suffix is not None:
            self._last_position = position
            body = self._use(self._later(terminals.shortest, sequence(body, suffix)))
        rule.body = choice(rule.body if extend else NOTHING, body)
        return rule

    def _options(self) -> Node | None:
        """What a lazy rule ends with after its body, or None if it is not lazy. A capture changes no text."""
        suffix = None
        while option := self._take(_REFERENCE):
            if option[0] not in ("capture", "stop_capture", "lazy", "suffix"):
                raise self._unsupported(f"the option {option[0]}", "Use lazy, suffix or a counted repeat.")
            value = self._atom() if self._take_sign("=") else EMPTY
            suffix = value if option[0] == "suffix" else suffix or EMPTY if option[0] == "lazy" else suffix
            self._take_sign(",")
        self._expect("]")
        return suffix

    def _alternatives(self) -> Node:
        options = [self._conjunction()]
        while self._take_sign("|"):
            options.append(self._conjunction())
        return choice(*options)

    def _conjunction(self) -> Node:
        parts = [self._sequence()]
        while self._in_terminal and self._take_sign("&"):
            parts.append(self._sequence())
        self._take(_ALIAS)
        return self._later(terminals.shared, *parts) if len(parts) > 1 else parts[0]

    def _sequence(self) -> Node:
        items = []
        while not self._is_at_end():
            item = self._atom()
            while not self._is_at_end() and (count := self._take(_COUNT)):
                item = self._repeat(item, count)
            items.append(item)
        return sequence(*items)

    def _is_at_end(self) -> bool:
        if self._peek() in ("", "|", ")", "]", "&" * self._in_terminal):
            return True
        return any(self._sees(pattern) for pattern in (_HEAD, _DIRECTIVE, _ALIAS))

    def _repeat(self, item: Node, count: re.Match[str]) -> Node:
        if count[0] in REPEAT_SIGNS:
            return repeat(item, *REPEAT_SIGNS[count[0]])
        low, is_range, high = count.groups()[:3] if count[1] else count.groups()[3:]
        if not (low or is_range):
            raise self._error("expected a count inside the braces")
        least = int(low or 0)
        return self._counted(item, least, int(high) if high else None if is_range else least, count[0])

    def _atom(self) -> Node:
        for opening, closing, least in (("(", ")", 1), ("[", "]", 0)):
            if self._take_sign(opening):
                inner = self._alternatives()
                self._expect(closing)
                return repeat(inner, least, 1)
        if self._in_terminal and self._take_sign("~"):
            return self._later(terminals.opposite, self._atom())
        leaf = self._leaf()
        if self._in_terminal or (
            isinstance(leaf, GrammarRule) and leaf.name in self._rules and not leaf.name.isupper()
        ):
            return leaf
        return self._use(self._as_lexed(leaf))

    def _use(self, terminal: Node) -> Node:
        if self._ignored is EMPTY:
            return terminal
        self._uses[use := GrammarRule("", sequence(terminal, self._ignored))] = terminal
        return use

    def _leaf(self) -> Node:
        if span := self._take(_RANGE):
            low, high = _unquote(span[1]), _unquote(span[2])
            if len(low) != 1 or len(high) != 1 or high < low:
                raise self._error(f"{span[0]} is not a range from one character up to another")
            return chars([(ord(low), ord(high))])
        if string := self._take(_STRING):
            text = _unquote(string[1])
            any_case = f"(?{'a' * text.isascii()}i){re.escape(text)}"  # Or the long s would pass for an s.
            return self._placed(partial(parse_regex, any_case) if string[2] else partial(Text, text))
        if regex := self._take(_REGEX):
            return self._regex(regex[1][1:-1], regex[2])
        if name := self._take(_REFERENCE):
            if self._text.startswith("{", self._position) and not _COUNT.match(self._text, self._position):
                raise self._unsupported("a template", "Write the rule out for each use.")
            return self._rule(name[0])
        if token := self._token():
            return token
        if inline := self._take(_INLINE):
            if inline[0] != "%json":
                raise self._unsupported(inline[0])
            start = self._position
            self._json()
            return Json(self._text[start : self._position].strip())
        unclosed = {'"': "the string is not closed", "'": "the string is not closed", "/": "the regex is not closed"}
        raise self._error(unclosed.get(self._peek(), f"unexpected {self._peek()!r}"))

    def _regex(self, pattern: str, flags: str) -> Node:
        if "\n" in pattern and "x" not in flags:
            raise self._error("the regex is not closed")
        node = self._placed(partial(parse_regex, f"(?{flags}){pattern}" if flags else pattern))
        if terminals.has_lazy_quantifier(pattern):
            self._lazy.add(node := GrammarRule("", node))
        return node

    def _json(self) -> object:
        self._peek()
        try:
            value, self._position = json.JSONDecoder().raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            self._last_position = error.pos
            raise self._error(f"this is not JSON ({error.msg})") from None
        return value

    def _as_lexed(self, terminal: Node) -> Node:
        """A terminal with a lazy quantifier in it ends as soon as it can."""
        if not terminal.children():
            return terminal
        whole = GrammarRule("", terminal)

        def work_out() -> Node:
            is_lazy = bool(self._lazy) and not self._lazy.isdisjoint(walk(terminal))
            return self._apply(terminals.shortest, terminal) if is_lazy else terminal

        self._deferred[whole] = (work_out, self._last_position)
        return whole

    def _later(self, operation: Callable[..., Node], *operands: Node) -> Node:
        result = GrammarRule("", choice(*operands))  # So that a walk comes to the operands first.
        self._deferred[result] = (partial(self._apply, operation, *operands), self._last_position)
        return result

    def _apply(self, operation: Callable[..., Node], *operands: Node) -> Node:
        for operand in operands:
            if operand not in (parts := finite_nodes(operand)) or any(isinstance(p, Token | Json) for p in parts):
                raise self._unsupported("`&`, `~` or laziness on what holds recursion, a token or %json")
        return self._placed(partial(operation, *operands))

    def _placed(self, make: Callable[[], Node]) -> Node:
        try:
            return make()
        except GrammarError as error:
            raise self._error(error.cause, error.hint, type(error)) from None

    def _unsupported(self, feature: str, hint: str | None = None) -> GrammarError:
        return self._error(f"{feature} is not supported", hint, UnsupportedSchemaError)


def _unquote(literal: str) -> str:
    """As in Lark, a backslash that begins no escape stands for itself. As in JSON, two surrogates may make a pair."""

    def character(escape: re.Match[str]) -> str:
        return chr(int(escape[0][2:], 16)) if len(escape[0]) > 2 else _ESCAPED.get(escape[0][1], escape[0])

    return _ESCAPE.sub(character, literal[1:-1]).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
