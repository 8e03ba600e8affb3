"""The text that verbatim strings are taken from, and the pieces of it that they may be."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property

import regex

from structgen_grammars.regex import expressions as rx
from structgen_grammars.regex.automata import Automata
from structgen_grammars.regex.expressions import Regex
from structgen_grammars.schema.ir import strings
from structgen_grammars.schema.ir.shapes import Strings

_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_UNSPACED = "".join(f"\\p{{scx={script}}}" for script in _UNSPACED_SCRIPTS)
_CHUNK = regex.compile(rf"(?V1)[\w--[{_UNSPACED}]][[\w--[{_UNSPACED}]]\p{{M}}]*|\X")
_NEARBY_CHARS = 128
_SURROGATE = regex.compile("[\ud800-\udfff]")


class Source:
    """A piece is a run of chunks. A chunk is a word or, outside words and in scripts without spaces, a character."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def chunks(self) -> list[str]:
        return _CHUNK.findall(self.text)

    def find(self, piece: str) -> tuple[int, int] | None:
        """Where the piece first occurs, in characters, or None if it is not a piece."""
        start = self.text.find(piece) if piece else -1
        while start >= 0 and not (self._is_boundary(start) and self._is_boundary(start + len(piece))):
            start = self.text.find(piece, start + 1)
        return (start, start + len(piece)) if start >= 0 else None

    def terminal(self) -> str:
        """The body of a Lark terminal for the pieces as JSON spells them, and for the empty string."""
        # Half a surrogate pair cannot be written. A raw NUL stands in for it, since no JSON string matches that.
        spelt = {
            chunk: "\0" if _SURROGATE.search(chunk) else json.dumps(chunk, ensure_ascii=False)[1:-1]
            for chunk in set(self.chunks)
        }
        return "%regex " + json.dumps({"substring_chunks": [spelt[chunk] for chunk in self.chunks] or ["\0"]})

    def has_piece_within(self, length: float) -> bool:
        return any(len(chunk) <= length and not _SURROGATE.search(chunk) for chunk in self.chunks)

    def count(self, shape: Strings, limit: int, automata: Automata) -> int:
        """How many different pieces surely have the shape, counted up to `limit`."""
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
