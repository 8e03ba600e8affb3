"""The two ways to guess a token: copying from a text, and recalling what followed in earlier outputs."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from structgen.engine.core.drafts.history import BREAK
from structgen_grammars import Vocabulary

TAIL_BYTES = 24

_SPACING = bytes.maketrans(b'\n\r\t"\0', b"     ")  # A value's words may stand on several lines, and without quotes.
_MATCH_BYTES = (2, 3, 4, 6, 9, 14, TAIL_BYTES)
_AHEAD_BYTES = 64
_MATCH_TOKENS = (4, 2, 1)
_MAX_PLACES = 24
_PHRASE_TOKENS = 5
_PHRASE = re.compile(rb'[\s:\[]*("?)([^",\]}]*)')
_MENTIONED, _UNMENTIONED = 12.0, 0.2  # The votes of a value that the document has, and of a string that it lacks.


class Clue(NamedTuple):
    """A token that may come next. Clues of one kind are right about equally often; `prior` is a first estimate."""

    token: int
    kind: Hashable
    prior: float


class Copier:
    """Guesses that the output goes on as a text does, from where the two have most in common."""

    def __init__(self, name: str, text: bytes, start: int, vocabulary: Vocabulary) -> None:
        """What precedes `start`, such as instructions that many prompts share, is searched last."""
        self._name = name
        self._text = text
        self._spaced = text.translate(_SPACING)
        self._start = self._at = start
        self._vocabulary = vocabulary
        self._num_matched = 0  # Bytes before `_at`.
        self._ahead: list[int] = []  # The tokens from `_at` on, last first.

    def seek(self, tail: bytes) -> None:
        """Find the end of the output, if possible just after the last place."""
        tail, near = tail.translate(_SPACING), max(self._start, self._at - 4 * _AHEAD_BYTES)
        self._num_matched, self._ahead = 0, []
        for size in _MATCH_BYTES:
            wanted = tail[-size:]
            if len(wanted) == self._num_matched:
                break
            if (found := self._spaced.find(wanted, near)) < 0 and (
                found := self._spaced.rfind(wanted, 0, near + size)
            ) < 0:
                break
            self._at, self._num_matched = found + len(wanted), len(wanted)

    def follow(self, token: int, text: bytes) -> bool:
        """Move past a token. False if the text goes on otherwise."""
        if not self._num_matched or not self._spaced.startswith(text.translate(_SPACING), self._at):
            return False
        self._at += len(text)
        self._num_matched += len(text)
        if not self._ahead or self._ahead.pop() != token:
            self._ahead = []
        return True

    def clues(self) -> Iterator[Clue]:
        if not self._num_matched or self._at == len(self._text):
            return
        if len(self._ahead) < 3:  # The last ones may be cut short.
            self._ahead = self._vocabulary.encode(self._text[self._at : self._at + _AHEAD_BYTES])[::-1]
        length = min(self._num_matched, TAIL_BYTES).bit_length()
        kind = (self._name, self._at > self._start, length)
        prior = length / 6 if self._at > self._start else length / 12
        ends_line = self._text[self._at] in b"\r\n"
        for token in self._ahead[-1:]:
            yield Clue(token, (kind, ends_line), prior)
        if ends_line:  # Where a line break cannot stand, it becomes a space.
            for token in self._vocabulary.encode(b" " + self._text[self._at : self._at + TAIL_BYTES].lstrip())[:1]:
                yield Clue(token, (kind, "joined"), prior / 2)


class Recaller:
    """Lets the latest places where earlier tokens ended as the output does vote on the next one."""

    def __init__(self, document: bytes, spell: Callable[[str], bytes]) -> None:
        self._document = document.translate(_SPACING).lower()
        self._spell = spell
        self._votes: dict[str, float] = {}
        self._text = ""
        self._places: list[int] = []
        self._num_matched = 0

    def seek(self, text: str, tail: str) -> None:
        """Both are tokens, as `history.as_text` gives them."""
        self._text, self._places = text, []
        for size in _MATCH_TOKENS:
            wanted, end = tail[-size:], len(text) - 1
            while len(self._places) < _MAX_PLACES and (found := text.rfind(wanted, 0, end)) >= 0:
                self._places.append(found + len(wanted))
                end = found + len(wanted) - 1
            if self._places:
                self._num_matched = size
                return

    def follow(self, token: int) -> bool:
        """Move past a token. False if no place goes on with it."""
        text, char = self._text, chr(token)
        self._places = [place + 1 for place in self._places if text.startswith(char, place)]
        self._num_matched += 1
        return bool(self._places)

    def clues(self) -> Iterator[Clue]:
        phrases = Counter([self._text[place : place + _PHRASE_TOKENS] for place in self._places])
        tally: dict[str, float] = {}
        for phrase, count in phrases.items():
            if phrase and phrase[0] != BREAK:
                tally[phrase[0]] = tally.get(phrase[0], 0.0) + count * self._votes_for(phrase)
        if tally:
            best = max(tally, key=tally.__getitem__)
            share = tally[best] / (sum(tally.values()) + 0.5)
            is_long = self._num_matched >= _MATCH_TOKENS[0]
            yield Clue(ord(best), (is_long, int(share**2 * 6)), share * (0.9 if is_long else 0.4))

    def _votes_for(self, phrase: str) -> float:
        """An earlier value is likelier to come again if this sample's document mentions it."""
        if phrase not in self._votes:
            match = _PHRASE.match(self._spell(phrase.partition(BREAK)[0]))
            assert match is not None
            quote, words = match.groups()
            is_mentioned = len(words) > 2 and words.lower() in self._document
            if len(self._votes) > 16 * _MAX_PLACES:
                self._votes.clear()
            self._votes[phrase] = _MENTIONED if is_mentioned else _UNMENTIONED if quote else 1.0
        return self._votes[phrase]
