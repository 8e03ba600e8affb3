"""Prints an expression as a Lark grammar for llguidance.

llguidance's lexer is greedy and never backs up, so where one lexeme ends and the next begins must not be in doubt.
All the text between two anchors (a JSON value, a marker's token, a recursive grammar) therefore becomes one lexeme,
whatever sequences, choices and loops it runs through. The grammar is built forwards, as a left-linear one.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from structgen_grammars.backends.llguidance.language import print_language
from structgen_grammars.backends.llguidance.recursive import RecursiveRules, compose, terminal_parts
from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence, Text, walk
from structgen_grammars.syntax.nodes import FreeText, GrammarRule, Json, Language
from structgen_grammars.vocabulary import Vocabulary

MAX_STEPS = 50_000
_ANY_TEXT = "/(?s:.*)/"

# The ways to reach a point: the rule for everything up to the last anchor ("" before the first), and the terminals
# for the text since.
_Front = dict[str, tuple[str, ...]]


class TooManyCopiesError(Exception):
    """The repeats around values and markers unroll too far."""


def print_lark(root: Node, vocabulary: Vocabulary, json_rule: Callable[[Json], str]) -> str:
    """The grammar, but for the rules of its schemas, whose names `json_rule` gives."""
    if isinstance(root, Json):  # A schema alone, which is most constraints, needs no printer.
        return f"start: a0\na0: {json_rule(root)}\n"
    return _Printer(root, vocabulary, json_rule).grammar(root)


class _Printer:
    def __init__(self, root: Node, vocabulary: Vocabulary, json_rule: Callable[[Json], str]) -> None:
        self._vocabulary, self._json_rule = vocabulary, json_rule
        self._definitions: dict[tuple[str, str], str] = {}  # (prefix, body) to name
        self._anchors: dict[tuple[tuple[tuple[str, tuple[str, ...]], ...], str], str] = {}  # (front, anchor) to name
        self._loops: dict[str, _Front] = {}  # What stood for the start of a loop while its body was printed.
        self._recursive = RecursiveRules(self._define)
        self._steps = 0
        self._terminals: dict[Node, str] = {}  # For each node that holds no anchor.
        self._finite: set[Node] = set()  # The nodes that reach no cycle.
        for node in walk(root):
            if all(child in self._finite for child in node.children()):
                self._finite.add(node)
            if all(child in self._terminals for child in node.children()) and (terminal := self._terminal(node)):
                self._terminals[node] = terminal

    def grammar(self, root: Node) -> str:
        lines = [f"start: {self._ways(self._follow(root, {'': ()}), '')}"]
        lines += [f"{name}: {self._ways(dict(front), anchor)}" for (front, anchor), name in self._anchors.items()]
        lines += self._recursive.lines()
        lines += [f"{name}: {body}" for (_, body), name in self._definitions.items()]
        return "\n".join(lines) + "\n"

    def _define(self, body: str, prefix: str = "T") -> str:
        return self._definitions.setdefault((prefix, body), f"{prefix}{len(self._definitions)}")

    def _terminal(self, node: Node) -> str | None:
        match node:
            case Text(value, marker) if len(self._vocabulary.split_at_markers(value, control=marker)) == 1:
                return json.dumps(value)
            case FreeText() if not self._markup_within(node):
                return self._free_text(node, last=True)
            case Language(regex):
                return print_language(regex, self._define)
            case Text() | FreeText() | Json():
                return None
        return self._define(compose(node, [self._terminals[part] for part in terminal_parts(node)]))

    def _free_text(self, node: FreeText, last: bool) -> str:
        terms = [_ANY_TEXT]
        if node.excludes:
            terms.append(f"~({_ANY_TEXT} ({' | '.join(map(json.dumps, node.excludes))}) {_ANY_TEXT})")
        if endings := last and node.barred_endings:
            terms.append(f"~({_ANY_TEXT} ({' | '.join(map(json.dumps, endings))}))")
        return self._define(" & ".join(terms))

    def _markup_within(self, node: FreeText) -> list[int]:
        """The markup tokens that can take no part in an excluded string."""
        markup = self._vocabulary.markup.items()
        return [token for token, name in markup if not any(_overlap(name, text) for text in node.excludes)]

    def _follow(self, node: Node, front: _Front) -> _Front:
        """The ways to reach the end of the node, given those to reach its start."""
        self._steps += 1 + len(front)
        if self._steps > MAX_STEPS:
            raise TooManyCopiesError
        if node in self._terminals:
            return _extend(front, self._terminals[node])
        match node:
            case Sequence(items):
                for item in items:
                    front = self._follow(item, front)
                return front
            case Choice(items):
                return self._merge(self._follow(item, front) for item in items)
            case Repeat():
                return self._follow_repeat(node, front)
            case Text():
                return self._follow_markers(node, front)
            case FreeText():
                text, tokens = self._free_text(node, last=False), _tokens(self._markup_within(node))
                front = self._loop(front, lambda start: self._anchor(_extend(start, text), tokens))
                return _extend(front, self._free_text(node, last=True))
            case Json():
                return self._anchor(front, self._json_rule(node))
            case GrammarRule(body=body) if node in self._finite:
                return self._follow(body, front)
        return self._anchor(front, self._recursive.name(node))

    def _follow_markers(self, node: Text, front: _Front) -> _Front:
        """A marker may be its token, or be spelt out."""
        for index, part in enumerate(self._vocabulary.split_at_markers(node.value, control=node.marker)):
            spelt = _extend(front, json.dumps(part))
            front = spelt | self._anchor(front, _tokens([self._vocabulary.markers[part]])) if index % 2 else spelt
        return front

    def _follow_repeat(self, node: Repeat, front: _Front) -> _Front:
        for _ in range(node.least):
            front = self._follow(node.item, front)
        if node.most is None:
            return self._loop(front, lambda start: self._follow(node.item, start))
        exits = [front]
        for _ in range(node.most - node.least):
            exits.append(self._follow(node.item, exits[-1]))
        return self._merge(exits)

    def _loop(self, front: _Front, body: Callable[[_Front], _Front]) -> _Front:
        start = f"loop {len(self._loops)}"
        self._loops[start] = {}
        ends = body({start: ()})
        without_anchor = ends.pop(start, ())
        front = self._merge([front, ends])
        if without_anchor:
            front = _extend(front, self._define(f"({' '.join(without_anchor)})*"))
        self._loops[start] = dict(front)  # A loop around this one changes what is returned.
        return front

    def _anchor(self, front: _Front, anchor: str) -> _Front:
        return {self._anchors.setdefault((tuple(front.items()), anchor), f"a{len(self._anchors)}"): ()}

    def _merge(self, fronts: Iterable[_Front]) -> _Front:
        """All their ways. Rules that the same text follows are joined, so that n tags in a loop cost n and not n²."""
        texts: dict[str, dict[tuple[str, ...], None]] = defaultdict(dict)
        for front in fronts:
            for rule, text in front.items():
                texts[rule][text] = None
        merged: _Front = {}
        rules: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for rule, options in texts.items():
            text = next(iter(options))
            if len(options) > 1:
                either = " | ".join(" ".join(option) for option in options if option)
                text = (self._define(f"({either})?" if () in options else either),)
            if rule in self._loops or not rule:
                merged[rule] = text
            else:
                rules[text].append(rule)
        for text, names in rules.items():
            merged[names[0] if len(names) == 1 else self._define(" | ".join(names), "either")] = text
        return merged

    def _ways(self, front: _Front, anchor: str) -> str:
        ways = []
        for rule, text in self._resolve(front):
            lexeme = self._define(" ".join(text)) if len(text) > 1 else "".join(text)
            ways.append(f"{rule} {lexeme} {anchor}".strip() or '""')
        return " | ".join(dict.fromkeys(ways))

    def _resolve(self, front: _Front) -> Iterator[tuple[str, tuple[str, ...]]]:
        for rule, text in front.items():
            if rule in self._loops:
                yield from ((earlier, start + text) for earlier, start in self._resolve(self._loops[rule]))
            else:
                yield rule, text


def _extend(front: _Front, terminal: str) -> _Front:
    return dict(front) if terminal == '""' else {rule: (*text, terminal) for rule, text in front.items()}


def _tokens(tokens: list[int]) -> str:
    return f"<[{','.join(map(str, tokens))}]>"


def _overlap(first: str, second: str) -> bool:
    """Whether some text can hold both strings with a character in common."""
    shared = range(1, min(len(first), len(second)))
    at_ends = any(first.endswith(second[:size]) or second.endswith(first[:size]) for size in shared)
    return at_ends or first in second or second in first
