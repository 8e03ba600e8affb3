"""The text that verbatim strings are taken from, and the pieces of it that they may be."""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate

import regex

from structgen_grammars.jsontext.strings import spelt
from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Quoting, Strings

Span = tuple[int, int]  # The start and end, in characters

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_PARTICLE_SCRIPTS = ("Hangul", "Arabic", "Hebrew")  # These write "in" or "and" as part of the next or last word.
_CUT_ANYWHERE = "".join(f"\\p{{scx={script}}}" for script in _UNSPACED_SCRIPTS + _PARTICLE_SCRIPTS)
_LETTER = rf"[\w--[\d{_CUT_ANYWHERE}]]"
_CHUNK = regex.compile(rf"(?V1) |\d[\d\p{{M}}]*|{_LETTER}[{_LETTER}\p{{M}}]*|\X")
_NEARBY_CHARS = 128
_CHUNKS_AT_ONCE = 8192  # Writing JSON holds the GIL.
_SURROGATE = regex.compile("[\ud800-\udfff]")


class Source:
    """One request's text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._pieces: dict[Quoting, Pieces] = {}

    def pieces(self, quoting: Quoting) -> Pieces:
        """What a string with this value of `x-verbatim` may be."""
        if quoting not in self._pieces:
            self._pieces[quoting] = _SingleSpaced(self.text) if quoting == "words" else Pieces(self.text)
        return self._pieces[quoting]


class Pieces:
    """A piece is a run of chunks. A chunk is a run of letters, a run of digits, or any other single character.

    In scripts whose words cannot be told by their spaces, each letter is a chunk too.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._counts: dict[tuple[Strings, int], int] = {}

    @cached_property
    def chunks(self) -> list[str]:
        known: dict[str, str] = {}
        return [known.setdefault(chunk, chunk) for chunk in _CHUNK.findall(self.text)]  # Equal ones share a string.

    @cached_property
    def spelling(self) -> tuple[bytes, list[int]]:
        """The text as JSON spells it, and where each chunk begins in that."""
        spellings = {chunk: spelt(chunk) for chunk in set(self.chunks)}
        parts = [spellings[chunk] for chunk in self.chunks]
        return b"".join(parts), list(accumulate(map(len, parts), initial=0))

    def __contains__(self, piece: str) -> bool:
        return any(self.spans(piece))

    def spans(self, piece: str) -> Iterator[Span]:
        """Each place in the source that the piece can be taken from, in order."""
        start = self.text.find(piece) if piece else -1
        while start >= 0:
            if self._is_boundary(start) and self._is_boundary(start + len(piece)):
                yield start, start + len(piece)
            start = self.text.find(piece, start + 1)

    @cached_property
    def terminal(self) -> str:
        """The body of a Lark terminal for the pieces as JSON spells them, and for the empty string."""
        return self._terminal(lambda chunk: spelt(chunk).decode())

    @cached_property
    def raw_terminal(self) -> str:
        """The same for the pieces as they stand."""
        return self._terminal(str)

    def _terminal(self, spell: Callable[[str], str]) -> str:
        # Half a surrogate pair cannot be written. A raw NUL stands in for it, since no verbatim string matches that.
        texts = {chunk: "\0" if _SURROGATE.search(chunk) else spell(chunk) for chunk in set(self.chunks)}
        chunks = [texts[chunk] for chunk in self.chunks] or ["\0"]
        parts = (json.dumps(chunks[at : at + _CHUNKS_AT_ONCE])[1:-1] for at in range(0, len(chunks), _CHUNKS_AT_ONCE))
        return f'%regex {{"substring_chunks": [{", ".join(parts)}]}}'

    def count(self, shape: Strings, limit: int, automata: Automata) -> int:
        """How many different pieces surely have the shape, counted up to `limit`."""
        if (shape, limit) not in self._counts:
            self._counts[shape, limit] = self._count(shape, limit, automata)
        return self._counts[shape, limit]

    def _count(self, shape: Strings, limit: int, automata: Automata) -> int:
        unbounded = strings.language(Strings(patterns=shape.patterns, barred=shape.barred))
        if not any(self._matches(unbounded, automata)):  # Without a length to count, this takes one quick pass.
            return 0
        found = set()
        for piece in self._matches(strings.language(shape), automata, merge=limit == 1 and not shape.excluded):
            if piece not in shape.excluded:
                found.add(piece)
            if len(found) >= limit:
                break
        return len(found)

    def _matches(self, wanted: Regex, automata: Automata, merge: bool = True) -> Iterator[str]:
        """Pieces in the set, by where they end. With `merge`, one start stands for all that reach the same state."""
        live: list[tuple[Regex, int]] = []
        end = 0
        for chunk in self.chunks:
            live.append((wanted, end))
            end += len(chunk)
            live = [(automata.after_text(state, chunk), start) for state, start in live if not _SURROGATE.search(chunk)]
            live = [pair for pair in (dict(live).items() if merge else live) if pair[0] is not rx.NOTHING]
            automata.budget.spend(len(live) // 2)
            yield from (self.text[start:end] for state, start in live if state.nullable)

    def _is_boundary(self, at: int) -> bool:
        """Whether a chunk starts or ends there. Only the text nearby is split, from a space if there is one."""
        nearby = max(0, at - _NEARBY_CHARS)
        chunks = _CHUNK.finditer(self.text, max(nearby, self.text.rfind(" ", nearby, at)), at + 1)
        return at == len(self.text) or any(chunk.start() == at for chunk in chunks)


class _SingleSpaced(Pieces):
    """The pieces of a text once each run of whitespace in it is one space. Spans are still those of the original."""

    def __init__(self, original: str) -> None:
        super().__init__(re.sub(r"\s{2,}|[^\S ]", " ", original))
        self._original = original

    def spans(self, piece: str) -> Iterator[Span]:
        for start, end in super().spans(piece):
            spaces, dropped = self._shortened_runs
            yield start + dropped[bisect_left(spaces, start)], end + dropped[bisect_left(spaces, end)]

    @cached_property
    def _shortened_runs(self) -> tuple[list[int], list[int]]:
        """Where each run of several characters has its one space, and how many characters were dropped before it."""
        runs = [run.span() for run in re.finditer(r"\s{2,}", self._original)]
        dropped = list(accumulate((end - start - 1 for start, end in runs), initial=0))
        return [start - before for (start, _), before in zip(runs, dropped, strict=False)], dropped
