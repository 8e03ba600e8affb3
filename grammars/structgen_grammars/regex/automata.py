"""Questions about regular expressions, answered by derivatives: only the states that a question needs are built."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from itertools import count, pairwise

from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.expressions import Op, Regex
from structgen_grammars.schema.limits import Budget


class Automata:
    """Remembers the states of one compile."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._derivatives: dict[tuple[Regex, int], Regex] = {}
        self._first_sets: dict[Regex, frozenset[CharSet]] = {}
        self._partitions: dict[frozenset[CharSet], list[CharSet]] = {}
        self._examples: dict[Regex, str | None] = {}
        self._shortest_examples: dict[Regex, str | None] = {}

    def matches(self, regex: Regex, text: str) -> bool:
        """Whether the whole text is in the set, in time linear in its length."""
        return self.after_text(regex, text).nullable

    def after_text(self, regex: Regex, text: str) -> Regex:
        for char in text:
            if regex is rx.NOTHING or regex is rx.ANYTHING:
                break
            regex = self.after(regex, ord(char))
        return regex

    def is_empty(self, regex: Regex) -> bool:
        return regex is rx.NOTHING if regex.plain else self.example(regex) is None

    def example(self, regex: Regex) -> str | None:
        """A short string of the set (a shortest one, if the expression is plain), or None if it has none."""
        if regex not in self._examples:
            self._examples[regex] = self._search(regex)
        return self._examples[regex]

    def shortest_example(self, regex: Regex) -> str | None:
        """As `example`, but it does not run on through a long repeat. In exchange it may search more states."""
        if regex not in self._shortest_examples:
            self._shortest_examples[regex] = self._search(regex, char_cost=1)
        return self._shortest_examples[regex]

    def strings(self, regex: Regex, limit: int) -> list[str] | None:
        """All strings of the set, or None if there are more than `limit`."""
        found: list[str] = []
        level = {regex: [""]}
        while level:
            following: dict[Regex, list[str]] = defaultdict(list)
            found += (text for state, texts in level.items() if state.nullable for text in texts)
            total = len(found)  # Each live prefix stands for at least one more string.
            for state, texts in level.items():
                for chars, target in self.moves(state):
                    if self.is_empty(target):
                        continue
                    total += len(texts) * sum(high - low + 1 for low, high in chars)
                    if total > limit:
                        return None
                    codes = list(charsets.codes(chars))
                    self.budget.spend(len(texts) * len(codes))
                    following[target] += (text + chr(code) for text in texts for code in codes)
            level = following
        return found if len(found) <= limit else None

    def moves(self, regex: Regex) -> list[tuple[CharSet, Regex]]:
        """The characters that may come first, in groups, each with what may follow it."""
        groups = self._partition(self._first(regex))
        self.budget.spend(len(groups))
        targets = ((chars, self.after(regex, chars[0][0])) for chars in groups)
        return [(chars, target) for chars, target in targets if target is not rx.NOTHING]

    def groups(self, regexes: Iterable[Regex]) -> list[CharSet]:
        """All characters, in groups that none of the expressions tells apart as its first."""
        groups = self._partition(frozenset([charsets.ANY]).union(*map(self._first, regexes)))
        return [chars for chars in groups if charsets.contains(charsets.ANY, chars[0][0])]

    def after(self, regex: Regex, code: int) -> Regex:
        """What may follow the character `code`."""
        found = self._derivatives.get((regex, code))
        if found is None:
            self.budget.spend(4 + len(regex.parts) // 2)
            found = self._derivatives[regex, code] = self._derive(regex, code)
        return found

    def _derive(self, regex: Regex, code: int) -> Regex:
        parts = regex.parts
        match regex.op:
            case Op.CHARS:
                return rx.EMPTY_STRING if charsets.contains(regex.chars, code) else rx.NOTHING
            case Op.SEQUENCE:
                heads = ((i, self.after(part, code)) for i, part in enumerate(_leading(regex)))
                return rx.either(*(rx.sequence(head, *parts[i + 1 :]) for i, head in heads if head is not rx.NOTHING))
            case Op.EITHER:
                return rx.either(*(self.after(part, code) for part in parts))
            case Op.BOTH:
                return rx.both(*(self.after(part, code) for part in parts))
            case Op.NOT:
                return rx.other_than(self.after(parts[0], code))
            case Op.REPEAT:
                rest = rx.repeat(parts[0], max(regex.low - 1, 0), regex.high - 1)
                return rx.sequence(self.after(parts[0], code), rest)

    def _search(self, regex: Regex, char_cost: int = 0) -> str | None:
        """Best first: the state that seems nearest to an end, counting the way so far, and of those the newest."""
        order = count(step=-1)
        came_from: dict[Regex, tuple[Regex, CharSet] | None] = {regex: None}
        frontier = [(regex.shortest, next(order), 0, regex)]
        while frontier:
            _, _, cost, state = heapq.heappop(frontier)
            cost += char_cost
            if state.nullable:
                chars = []
                while step := came_from[state]:
                    state = step[0]
                    chars.append(_readable(step[1]))
                return "".join(reversed(chars))
            for group, target in self.moves(state):
                if target not in came_from:
                    came_from[target] = (state, group)
                    heapq.heappush(frontier, (cost + target.shortest, next(order), cost, target))
        self._examples.update(dict.fromkeys(came_from))
        return None

    def _first(self, regex: Regex) -> frozenset[CharSet]:
        """The sets that the first character is tested against."""
        found = self._first_sets.get(regex)
        if found is None:
            own = [regex.chars] if regex.op is Op.CHARS else [charsets.ANY] if regex.op is Op.NOT else []
            found = self._first_sets[regex] = frozenset(own).union(*map(self._first, _leading(regex)))
        return found

    def _partition(self, sets: frozenset[CharSet]) -> list[CharSet]:
        """Groups of characters that none of the sets tells apart."""
        if sets not in self._partitions:
            flips: dict[int, int] = defaultdict(int)
            for index, chars in enumerate(sets):
                self.budget.spend(len(chars))
                for low, high in chars:
                    flips[low] ^= 1 << index
                    flips[high + 1] ^= 1 << index
            groups, inside = defaultdict(list), 0
            for start, end in pairwise(sorted(flips)):
                inside ^= flips[start]
                if inside:
                    groups[inside].append((start, end - 1))
            self._partitions[sets] = [tuple(ranges) for ranges in groups.values()]
        return self._partitions[sets]


def _leading(regex: Regex) -> tuple[Regex, ...]:
    """The parts that may hold the first character."""
    if regex.op is Op.SEQUENCE:
        for index, part in enumerate(regex.parts):
            if not part.nullable:
                return regex.parts[: index + 1]
    return regex.parts


def _readable(chars: CharSet) -> str:
    preferred = charsets.within(chars, ord("a"), ord("z")) or charsets.within(chars, ord("#"), 0x10FFFF) or chars
    return chr(preferred[0][0])
