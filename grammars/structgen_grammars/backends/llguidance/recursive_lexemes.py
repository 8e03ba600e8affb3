"""Cuts recursive rules into lexemes that are as long as they can be without changing the grammar's texts.

A mask is quick where most tokens stay inside one lexeme. So every regular part starts as one, and those that would
mislead the greedy lexer are cut until none does. At worst that ends with single characters, which never mislead.
"""

import itertools

from structgen_grammars.backends.llguidance.recursive_overruns import Overrun, Overruns, common
from structgen_grammars.backends.llguidance.recursive_rows import Lexeme, Loop, Rows
from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.regex import charsets, tree
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.regex.translation import regex_of
from structgen_grammars.regex.tree import Choice, Node, Repeat, Sequence, Text, choice, repeat, sequence, walk
from structgen_grammars.schema.limits import Budget
from structgen_grammars.syntax.loops import finite_nodes
from structgen_grammars.syntax.nodes import GrammarRule

_MAX_EXACT_COUNT = 32  # A repeat with a larger count is judged as if it had none, which takes fewer states.
_LETTERS = charsets.of_text("etaoin")


def cut_into_lexemes(rule: Node) -> Node | None:
    """The same texts, made of lexemes. None if that takes too much work, or leaves words to be read by letter."""
    try:
        return _Cutter(rule).cut()
    except (GrammarLimitError, RecursionError):
        return None


class _Cutter:
    def __init__(self, root: Node) -> None:
        self._root, finite = root, finite_nodes(root)
        self._automata = Automata(Budget())
        self._optional = {node for node, length in tree.shortest_lengths(root).items() if not length}
        self._irregular = {node for node in walk(root) if node not in finite}
        self._regexes: dict[Node, Regex] = {}
        self._inexact: set[Node] = set()
        for node in finite:  # Children first, so that a deep one needs no deep stack.
            self._regex(node)
        self._made: dict[Node, Node] = {}
        self._pending: list[GrammarRule] = []

    def cut(self) -> Node | None:
        whole, overruns = self._inside(self._root), Overruns(self._automata)
        for rule in self._pending:  # The list grows meanwhile.
            rule.body = self._structure(rule.body)
        while True:
            rows = Rows(whole, overruns.overlap, self._automata.budget)
            if any(_is_any_letter(lexeme) and lexeme in rows.after(lexeme) for lexeme in rows.lexemes):
                return None
            if not (harmful := overruns.harmful(rows)):
                return whole
            # Runs matter most, and cutting the others may clear them.
            for lexeme in [lexeme for lexeme in harmful if not lexeme.loop] or list(harmful):
                if lexeme.loop:
                    self._narrow(lexeme.loop, harmful[lexeme])
                else:
                    lexeme.pieces = self._cut(lexeme.source, harmful[lexeme].text)

    def _inside(self, node: Node) -> Node:
        if self._is_regular(node):
            return self._lexeme(node)
        if node not in self._made:
            self._made[node] = rule = GrammarRule("", node)  # Any node may be where a cycle closes.
            self._pending.append(rule)
        return self._made[node]

    def _structure(self, node: Node) -> Node:
        match node:
            case GrammarRule(body=body):
                return self._inside(body)
            case Repeat(item, 0 | 1 as least, None):
                return self._loop(item, least)
            case Sequence(items):
                runs = itertools.groupby(items, self._is_regular)
                parts = [part for regular, run in runs for part in ([sequence(*run)] if regular else run)]
            case Choice(items):
                regular = list(filter(self._is_regular, items))
                parts = [choice(*regular)] * bool(regular) + [item for item in items if not self._is_regular(item)]
            case _:
                parts = list(node.children())
        return _like(node, [self._inside(part) for part in parts])

    def _loop(self, item: Node, least: int) -> Node:
        options, least = self._options(item, set()), 0 if self._is_optional(item) else least
        if len(options) == 1 and isinstance(options[0], Sequence):
            parts = options[0].items
            needed = [index for index, part in enumerate(parts) if not self._is_optional(part)]
            if len(needed) == 1 and all(self._is_regular(part) for part in parts if self._is_optional(part)):
                return Repeat(self._spaced(parts, needed[0]), least, 1)
        return self._plain_loop(options, least)

    def _plain_loop(self, options: list[Node], least: int) -> Loop:
        loop = Loop([], [self._inside(option) for option in options if not self._is_regular(option)], least)
        self._set_run(loop, list(filter(self._is_regular, options)))
        return loop

    def _spaced(self, parts: tuple[Node, ...], index: int) -> Node:
        """A loop such as `(space? word)+` as `space? word+ (space word+)*`, in which no word runs into the next."""
        before, after = sequence(*parts[:index]), sequence(*parts[index + 1 :])
        words = self._plain_loop(self._options(parts[index], set()), 1)
        space = self._not_empty(sequence(after, before))
        more = [] if space is tree.NOTHING else [Repeat(Sequence((self._lexeme(space), words)), 0, None)]
        return Sequence((self._lexeme(before), words, *more, self._lexeme(after)))

    def _options(self, node: Node, seen: set[Node]) -> list[Node]:
        """Parts whose repeats are the node's. None is a loop, which would be ambiguous inside another."""
        if node in seen:
            return []
        seen.add(node)
        match node:
            case Text(""):
                return []
            case Sequence() if not self._is_optional(node):
                return [node]
            case GrammarRule() | Choice() | Sequence() | Repeat(least=0 | 1):
                return [option for child in node.children() for option in self._options(child, seen)]
        return [node]

    def _not_empty(self, node: Node) -> Node:
        self._automata.budget.spend(1)
        if not self._is_optional(node):
            return node
        match node:
            case Repeat(item, _, most):
                return sequence(self._not_empty(item), repeat(item, 0, most and most - 1))
            case Sequence(items):
                return choice(*(sequence(self._not_empty(item), *items[i + 1 :]) for i, item in enumerate(items)))
        return choice(*map(self._not_empty, node.children()))

    def _set_run(self, loop: Loop, options: list[Node]) -> None:
        loop.options, loop.run = options, None
        if options:
            loop.run = self._lexeme(repeat(choice(*options), loop.least))
            loop.run.source, loop.run.loop = repeat(choice(*options), 1), loop

    def _narrow(self, loop: Loop, overrun: Overrun) -> None:
        """Take out of the run its options of several characters, or if it has none, the characters at fault."""
        single = [option for option in loop.options if self._regex(option).op is rx.Op.CHARS]
        if longer := [option for option in loop.options if option not in single]:
            loop.others.append(self._lexeme(choice(*longer)))
        else:
            chars = self._regex(choice(*single)).chars
            loop.others.append(self._lexeme(tree.chars(overrun.chars)))
            rest = common(chars, charsets.invert(overrun.chars))
            single = [tree.chars(rest)] if rest else []
        self._set_run(loop, single)

    def _cut(self, node: Node, text: str) -> Node:
        """The same texts in smaller lexemes, which come nearer to ending where `text` does."""
        match node:
            case GrammarRule(body=body):
                return self._cut(body, text)
            case Repeat(item, 0 | 1 as least, None):
                return self._loop(item, least)
            case Repeat(item):
                return _like(node, [self._lexeme(item)])
            case Choice(items):
                involved = [item for item in items if self._begins(self._regex(item), text)]
                rest = choice(*(item for item in items if item not in involved))
                return choice(*(self._lexeme(part) for part in [*involved, rest] if part is not tree.NOTHING))
        atoms, regex, size = self._atoms(node), rx.EMPTY_STRING, 0
        while size < len(atoms) - 1 and (not self._begins(regex, text) or self._is_optional(atoms[size])):
            regex, size = rx.sequence(regex, self._regex(atoms[size])), size + 1
        if not size:
            return self._cut(atoms[0], text)
        return Sequence((self._lexeme(sequence(*atoms[:size])), self._lexeme(sequence(*atoms[size:]))))

    def _atoms(self, node: Node) -> list[Node]:
        self._automata.budget.spend(1 + node.min_chars)
        if isinstance(node, Sequence | GrammarRule):
            return [atom for child in node.children() for atom in self._atoms(child)]
        return list(map(Text, node.value)) if isinstance(node, Text) else [node]

    def _begins(self, regex: Regex, text: str) -> bool:
        self._automata.budget.spend(1 + len(text) // 8)
        return self._automata.after_text(regex, text) is not rx.NOTHING

    def _lexeme(self, node: Node) -> Lexeme:
        self._automata.budget.spend(20)
        return Lexeme(node, self._regex(node), node not in self._inexact)

    def _is_regular(self, node: Node) -> bool:
        return node not in self._irregular

    def _is_optional(self, node: Node) -> bool:
        return self._regex(node).nullable if self._is_regular(node) else node in self._optional

    def _regex(self, node: Node) -> Regex:
        """The texts of a node that reaches no cycle, or more."""
        if node not in self._regexes:
            judged = node
            if isinstance(node, Repeat) and max(node.least, node.most or 0) > _MAX_EXACT_COUNT:
                judged = Repeat(node.item, min(node.least, 1), None)
            regex = regex_of(judged, [self._regex(child) for child in node.children()])
            self._automata.budget.spend(1 + len(regex.parts) // 8)
            if judged is not node or not self._inexact.isdisjoint(node.children()):
                self._inexact.add(node)
            self._regexes[node] = regex
        return self._regexes[node]


def _is_any_letter(lexeme: Lexeme) -> bool:
    return lexeme.regex.op is rx.Op.CHARS and common(lexeme.regex.chars, _LETTERS) == _LETTERS


def _like(node: Node, children: list[Node]) -> Node:
    if isinstance(node, Repeat):
        return Repeat(children[0], node.least, node.most)
    return Sequence(tuple(children)) if isinstance(node, Sequence) else Choice(tuple(children))
