"""Keeps a Lark grammar's words, and its comments, from running into what follows them.

Lark's lexer reads `afrom` as one name, never as the name `a` and the keyword `from`. So straight after a name, number,
keyword or line comment, the characters that would be read as more of it are barred. Each rule is copied for what is
barred before it and after it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce

from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.regex.translation import regex_of
from structgen_grammars.regex.tree import (
    EMPTY,
    NOTHING,
    Chars,
    Choice,
    Node,
    Repeat,
    Sequence,
    Text,
    choice,
    repeat,
    sequence,
    walk,
)
from structgen_grammars.schema.limits import Budget
from structgen_grammars.syntax.lark_terminals import not_beginning_with
from structgen_grammars.syntax.loops import finite_nodes
from structgen_grammars.syntax.nodes import GrammarRule, options_of

_MAX_COUNT = 16  # Within a repeat of more, words are not kept apart.
_MAX_STATES = 64  # Nor is a terminal with more a word.
_MAX_KINDS = 4  # Of names and numbers, by the characters that go on with them
_FREE: CharSet = ()

_Copies = dict[tuple[CharSet, CharSet], Node]  # By the characters that are barred before, and after


def keep_words_apart(start: Node, uses: Mapping[Node, Node], ignorable: Node) -> Node | None:
    """The texts of `start`, with ignored text before them. None if no word or comment could run on.

    `uses` has each node that is a terminal with any ignored text after it, and that terminal.
    """
    automata = Automata(Budget())
    if (space := _regex(ignorable)) is None:
        return None
    regexes = {use: regex for use in walk(start) if use in uses and (regex := _regex(uses[use])) and not regex.nullable}
    barred = _barred_after(dict.fromkeys(regexes.values()), automata) if automata.matches(space, " ") else {}
    piece, comments = _gap_parts(ignorable, automata)
    if not (barred or comments):
        return None
    kinds = [_FREE, *dict.fromkeys(barred.values())]
    gaps = {_FREE: repeat(piece)} | {chars: sequence(repeat(piece), text) for chars, text in comments.items()}
    all_kinds = [*dict.fromkeys([*kinds, *gaps])]
    leaves: dict[Node, _Copies] = {}
    for use, terminal in uses.items():
        regex, leaves[use] = regexes.get(use), {}
        endings = gaps | {barred[regex]: EMPTY, _FREE: repeat(piece, 1)} if regex and regex in barred else gaps
        for before in all_kinds if regex else kinds:
            if (allowed := _without_start(before, terminal, regex, automata)) is not NOTHING:
                leaves[use] |= {(before, after): sequence(allowed, ending) for after, ending in endings.items()}
    leaves[opening := GrammarRule("", EMPTY)] = {(_FREE, after): gap for after, gap in gaps.items()}
    return _Copier(leaves, all_kinds).whole(Sequence((opening, start)))


def _gap_parts(ignorable: Node, automata: Automata) -> tuple[Node, dict[CharSet, Node]]:
    """What may be repeated between terminals; and the comments that have no closing sign, by what goes on with them."""
    plain = []
    comments: dict[CharSet, Node] = {}
    for option in options_of(ignorable):
        chars = _always_longer(_regex(option) or rx.NOTHING, automata)
        if charsets.contains(chars, ord("a")) and (chars in comments or len(comments) < _MAX_KINDS):
            comments[chars] = choice(comments.get(chars, NOTHING), option)
        else:
            plain.append(option)
    closer = choice(*plain)
    closed = (
        sequence(text, _without_start(chars, closer, _regex(closer), automata)) for chars, text in comments.items()
    )
    return choice(closer, *closed), comments


def _without_start(barred: CharSet, node: Node, regex: Regex | None, automata: Automata) -> Node:
    if regex is None or (allowed := _outside(barred, regex, automata)) == _outside(_FREE, regex, automata):
        return node
    return not_beginning_with(barred, node) if allowed else NOTHING


def _outside(barred: CharSet, regex: Regex, automata: Automata) -> CharSet:
    """The characters that it may begin with, but for the barred."""
    return charsets.invert(charsets.invert(charsets.union(chars for chars, _ in automata.moves(regex))) + barred)


def _barred_after(terminals: Iterable[Regex], automata: Automata) -> dict[Regex, CharSet]:
    """For names and numbers, what goes on with each of their texts; for keywords, that of a name that they match."""
    words: dict[Regex, CharSet] = {}
    for regex in terminals:
        chars = _always_longer(regex, automata)
        is_word = any(charsets.contains(chars, ord(char)) for char in "aA0") and not charsets.contains(chars, ord(" "))
        if is_word and len({chars, *words.values()}) <= _MAX_KINDS:
            words[regex] = chars
    names = [regex for regex, chars in words.items() if any(charsets.contains(chars, ord(char)) for char in "aA")]
    for regex in terminals:
        for name in names if 1 < regex.shortest <= regex.longest <= _MAX_STATES else ():
            if regex not in words and automata.is_empty(rx.both(regex, rx.other_than(name))):
                words[regex] = words[name]
    return words


def _always_longer(regex: Regex, automata: Automata) -> CharSet:
    """The characters that make each of its texts another."""
    states, lacking = [regex], []
    for state in states:
        if regex.longest <= _MAX_STATES or len(states) > _MAX_STATES:
            return ()
        moves = automata.moves(state)
        states += dict.fromkeys(rest for _, rest in moves if rest not in states)
        if state.nullable:
            lacking.append(charsets.invert(charsets.union(chars for chars, rest in moves if rest.nullable)))
    return charsets.invert(charsets.union(lacking))


def _regex(root: Node) -> Regex | None:
    """None if it holds recursion, a token or a JSON value."""
    regexes: dict[Node, Regex] = {}
    for node in finite_nodes(root):
        if not isinstance(node, Text | Chars | Sequence | Choice | Repeat | GrammarRule):
            return None
        regexes[node] = regex_of(node, [regexes[child] for child in node.children()])
    return regexes.get(root)


class _Copier:
    def __init__(self, leaves: dict[Node, _Copies], kinds: list[CharSet]) -> None:
        self._leaves, self._kinds = leaves, kinds
        self._nothing_read: _Copies = {(kind, kind): EMPTY for kind in kinds}
        self._rules: dict[GrammarRule, dict[tuple[CharSet, CharSet], GrammarRule]] = {}
        self._loops: dict[Node, GrammarRule] = {}
        self._known = dict(leaves)

    def whole(self, start: Node) -> Node:
        """A copy of a rule is made once it has a text, so the rules are gone through until no more are found."""
        self._copies(start)
        size = -1
        while size < (size := len(self._rules) + sum(map(len, self._rules.values()))):
            self._known = dict(self._leaves)
            for rule, copies in reversed(list(self._rules.items())):
                for ends, body in self._copies(rule.body).items():
                    copies.setdefault(ends, GrammarRule(rule.name, body)).body = body
        self._known = dict(self._leaves)
        return choice(*(node for (before, _), node in self._copies(start).items() if before == _FREE))

    def _copies(self, node: Node) -> _Copies:
        if node not in self._known:
            self._known[node] = self._copy(node)
        return self._known[node]

    def _copy(self, node: Node) -> _Copies:
        match node:
            case GrammarRule():
                return dict(self._rules.setdefault(node, {}))
            case Choice(items):
                return _either(map(self._copies, items))
            case Sequence(items):
                return reduce(_before, map(self._copies, reversed(items)))
            case Repeat(item, least, most) if max(least, most or 0) <= _MAX_COUNT:
                once, rest = self._copies(item), self._any_number(item) if most is None else self._nothing_read
                for _ in range(least, most or 0):
                    rest = _either([self._nothing_read, _before(rest, once)])
                return reduce(_before, [once] * least, rest)
            case Text(""):
                return self._nothing_read
        return {(kind, _FREE): node for kind in self._kinds}

    def _any_number(self, item: Node) -> _Copies:
        once = self._copies(item)
        if item not in self._loops and not any(after for _, after in once):
            loop = {(_FREE, _FREE): repeat(once.get((_FREE, _FREE), NOTHING))}
            return _either([self._nothing_read, _before(loop, once)])
        if item not in self._loops:
            self._loops[item] = rule = GrammarRule("", NOTHING)
            rule.body = Choice((EMPTY, Sequence((rule, item))))
        return self._copies(self._loops[item])


def _before(second: _Copies, first: _Copies) -> _Copies:
    """Built from the end, so that the copies share what follows them."""
    return _either(
        {(before, after): sequence(head, *(rest.items if isinstance(rest, Sequence) else [rest]))}
        for (before, between), head in first.items()
        for (start, after), rest in second.items()
        if start == between
    )


def _either(options: Iterable[_Copies]) -> _Copies:
    merged: dict[tuple[CharSet, CharSet], list[Node]] = defaultdict(list)
    for copies in options:
        for ends, node in copies.items():
            merged[ends].append(node)
    return {ends: choice(*nodes) for ends, nodes in merged.items()}
