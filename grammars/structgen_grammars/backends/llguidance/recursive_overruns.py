"""Finds where llguidance's lexer would read past the end of a lexeme, and so lose a valid text.

The lexer reads all the lexemes that the parser wants at once. It ends one only when none of them can take the next
byte, and it never backs up.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from structgen_grammars.backends.llguidance.recursive_rows import Lexeme, Rows
from structgen_grammars.regex import charsets
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.expressions import Regex


class Overrun(NamedTuple):
    """A lexeme ends with `text`, but another goes on with any of `chars`."""

    text: str
    chars: CharSet
    kept: CharSet  # The characters with which the text would still be a whole lexeme of the first kind


class _Meeting(NamedTuple):
    overlap: bool
    overruns: list[Overrun]


class Overruns:
    """Remembers what it has learnt about the regexes of one grammar."""

    def __init__(self, automata: Automata) -> None:
        self._automata = automata
        self._moves = cache(automata.moves)
        self._meetings: dict[tuple[Regex, Regex], _Meeting] = {}
        self._firsts: dict[Regex, CharSet] = {}

    def overlap(self, first: Regex, second: Regex) -> bool:
        """Whether both match some text that is not empty."""
        return self._meet(first, second).overlap

    def harmful(self, rows: Rows) -> dict[Lexeme, Overrun]:
        """The lexemes that read too far. With none, the lexer loses no text of the grammar."""
        found: dict[Lexeme, Overrun] = {}
        for lexeme in rows.lexemes:
            for longer, overrun in self._past(lexeme, rows):
                first = found.get(longer, overrun)
                found[longer] = first._replace(chars=charsets.of(first.chars + overrun.chars))
        return found

    def _past(self, lexeme: Lexeme, rows: Rows) -> Iterator[tuple[Lexeme, Overrun]]:
        followers = {(follower.regex, follower.exact): follower for follower in rows.after(lexeme)}.values()
        upcoming = charsets.of({span for follower in followers for span in self._first(follower.regex)})
        for longer in rows.beside(lexeme):
            for overrun in self._meet(lexeme.regex, longer.regex).overruns:
                # The lexer works on bytes, so a character that merely begins alike misleads it too.
                if misleading := common(_alike(overrun.chars), upcoming):
                    kept = overrun.kept if lexeme.exact else ()
                    if lost := [span for follower in followers for span in self._lost(follower, misleading, kept)]:
                        yield longer, overrun._replace(chars=common(overrun.chars, _alike(charsets.of(lost))))

    def _lost(self, follower: Lexeme, misleading: CharSet, kept: CharSet) -> Iterator[tuple[int, int]]:
        """A character is not lost if the lexeme before can keep it and the follower can do without it."""
        self._automata.budget.spend(1)
        for chars, rest in self._moves(follower.regex):
            if chars := common(chars, misleading):
                spare = common(chars, kept) and self._can_spare(follower, rest)
                yield from common(chars, charsets.invert(kept)) if spare else chars

    def _can_spare(self, follower: Lexeme, rest: Regex) -> bool:
        whole = follower.regex
        return follower.exact and (rest is whole or self._automata.is_empty(rx.both(rest, rx.other_than(whole))))

    def _meet(self, ending: Regex, longer: Regex) -> _Meeting:
        if ending is longer and ending.shortest == ending.longest:  # So a long literal need not be read through.
            return _Meeting(True, [])
        if (ending, longer) not in self._meetings:
            overlap = False
            overruns: dict[tuple[CharSet, CharSet], Overrun] = {}
            for text, ended, going in self._together(ending, longer):
                if ended.nullable:
                    overlap |= going.nullable
                    if chars := self._first(going):
                        kept = charsets.of(span for on, rest in self._moves(ended) if rest.nullable for span in on)
                        overruns.setdefault((chars, kept), Overrun(text, chars, kept))
            self._meetings[ending, longer] = _Meeting(overlap, list(overruns.values()))
        return self._meetings[ending, longer]

    def _together(self, first: Regex, second: Regex) -> Iterator[tuple[str, Regex, Regex]]:
        """Each pair of states that one text leads to, with a shortest such text that is not empty."""
        pending, seen = [("", first, second)] if common(self._first(first), self._first(second)) else [], set()
        for text, first, second in pending:
            self._automata.budget.spend(len(self._moves(first)) * len(self._moves(second)) + len(text) // 64)
            for chars, one in self._moves(first):
                for more, other in self._moves(second):
                    if (one, other) not in seen and (shared := common(chars, more)):
                        seen.add((one, other))
                        pending.append((text + chr(shared[0][0]), one, other))
                        yield pending[-1]

    def _first(self, regex: Regex) -> CharSet:
        if regex not in self._firsts:
            self._firsts[regex] = charsets.of(span for chars, _ in self._moves(regex) for span in chars)
        return self._firsts[regex]


@lru_cache(maxsize=1024)
def common(first: CharSet, second: CharSet) -> CharSet:
    """The characters that are in both sets."""
    if not first or not second or first[-1][1] < second[0][0] or second[-1][1] < first[0][0]:
        return ()
    return charsets.invert(charsets.invert(first) + charsets.invert(second))


@lru_cache(maxsize=256)
def _alike(chars: CharSet) -> CharSet:
    """All the characters that share their first byte in UTF-8 with one of the set."""

    def block(code: int) -> tuple[int, int]:
        start, bits = next(width for width in ((0x10000, 18), (0x800, 12), (0x80, 6), (0, 0)) if code >= width[0])
        return max(start, code >> bits << bits), min(0x10FFFF, code | (1 << bits) - 1)

    return charsets.of((block(low)[0], block(high)[1]) for low, high in chars)
