"""The two ways to guess a token: copying from a text, and recalling what followed in earlier outputs."""

import re
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Protocol

from structgen.engine.core.drafts.history import BREAK
from structgen_grammars import Vocabulary

# A token that may come next, the kind of clue, and a first estimate of how often clues of that kind are right.
Clue = tuple[int, Hashable, float]
Spell = Callable[[str], bytes]  # From tokens as `history.as_text` gives them.

_SPACING = bytes.maketrans(b'\n\r\t"\0', b"     ")  # A value's words may stand on several lines, and without quotes.
_MATCH_BYTES = (2, 4, 8, 16)
_NEAR_BYTES = 256
_MATCH_TOKENS = (4, 2, 1)
_MAX_PLACES = 24
_PHRASE_TOKENS = 4
_MAX_PHRASES = 512
_PHRASE = re.compile(rb'[\s:\[]*("?)([^",\]}]*)')
_MENTIONED, _UNMENTIONED = 12.0, 0.2  # The votes of a value that the document has, and of a string that it lacks.


class Finder(Protocol):
    """Keeps a place in some text that has the same end as the output."""

    def seek(self, tail: str) -> None:
        """Look for the output's last tokens."""

    def follow(self, token: int) -> bool:
        """Move past a token. False if the text goes on otherwise."""

    def clues(self) -> list[Clue]:
        """What comes next there."""


class Copier:
    """Goes by bytes, since the text and the output may be split into different tokens."""

    def __init__(self, name: str, text: bytes, start: int, vocabulary: Vocabulary, spell: Spell) -> None:
        """What precedes `start`, such as instructions that many prompts share, is searched last."""
        self._name = name
        self._text = text
        self._spaced = text.translate(_SPACING)
        self._start = self._at = start
        self._vocabulary = vocabulary
        self._spell = spell
        self._num_matched = 0  # Bytes before `_at`.
        self._ahead: list[int] = []  # The tokens from `_at` on, last first.

    def seek(self, tail: str) -> None:
        """Of equal matches it takes the first from about its last place on."""
        text, spaced, before = self._spell(tail).translate(_SPACING), self._spaced, self._at
        near, self._num_matched = max(self._start, before - _NEAR_BYTES), 0
        for size in _MATCH_BYTES:
            wanted = text[-size:]
            if (found := spaced.find(wanted, near)) < 0 and (found := spaced.rfind(wanted, 0, near + size)) < 0:
                break
            self._at, self._num_matched = found + len(wanted), len(wanted)
        if self._at != before:
            self._ahead = []

    def follow(self, token: int) -> bool:
        text = self._vocabulary.text_bytes[token]
        if not self._num_matched or not self._spaced.startswith(text.translate(_SPACING), self._at):
            return False
        self._at += len(text)
        self._num_matched += len(text)
        if not self._ahead or self._ahead.pop() != token:
            self._ahead = []
        return True

    def clues(self) -> list[Clue]:
        at, length = self._at, min(self._num_matched, _MATCH_BYTES[-1]).bit_length()
        if not length or at == len(self._text):
            return []
        is_own, ends_line = at > self._start, self._text[at] in b"\r\n"
        kind, prior = (self._name, is_own, length), length / (5.5 if is_own else 12)
        if not self._ahead:
            self._ahead = self._tokens(self._text[at : at + 10 * length])[::-1]
        clues: list[Clue] = [(token, (kind, ends_line), prior) for token in self._ahead[-1:]]
        if ends_line:  # Where a line break cannot stand, it becomes a space.
            joined = self._tokens(b" " + self._text[at : at + _MATCH_BYTES[-1]].lstrip())
            clues += [(token, kind, prior / 2) for token in joined[:1]]
        return clues

    def _tokens(self, text: bytes) -> list[int]:
        """Without the last, which may be cut short."""
        tokens = self._vocabulary.encode(text)
        return tokens[:-1] or tokens


class Recaller:
    """Lets the latest places where the same tokens stood vote on the next one."""

    def __init__(self, document: bytes, spell: Spell) -> None:
        self.text = ""  # The outputs to search, as `history.as_text` gives them.
        self._document = document.translate(_SPACING).lower()
        self._spell = spell
        self._votes: dict[str, float] = {}
        self._places: list[int] = []
        self._num_matched = 0

    def seek(self, tail: str) -> None:
        rfind = self.text.rfind
        places = self._places = []
        for size in _MATCH_TOKENS:
            wanted, place = tail[-size:], len(self.text)
            for _ in range(_MAX_PLACES):
                if (found := rfind(wanted, 0, place - 1)) < 0:
                    break
                places.append(place := found + len(wanted))
            if places:
                self._num_matched = size
                return

    def follow(self, token: int) -> bool:
        text, char = self.text, chr(token)
        self._places = [place + 1 for place in self._places if text[place] == char and place + 1 < len(text)]
        self._num_matched += 1
        return bool(self._places)

    def clues(self) -> list[Clue]:
        text, places = self.text, self._places
        tally = dict.fromkeys([text[place] for place in places], 0.0)
        if len(tally) == 1:
            tally[text[places[0]]] = len(places)
        else:
            for phrase, count in Counter([text[place : place + _PHRASE_TOKENS] for place in places]).items():
                tally[phrase[0]] += count * (self._votes.get(phrase) or self._weigh(phrase))
        tally.pop(BREAK, None)
        if not tally:
            return []
        best = max(tally, key=tally.__getitem__)
        share = tally[best] / (sum(tally.values()) + 0.5)
        is_long = self._num_matched >= _MATCH_TOKENS[0]
        return [(ord(best), (is_long, int(share**2 * 6)), share * (0.9 if is_long else 0.4))]

    def _weigh(self, phrase: str) -> float:
        """An earlier value is likelier to come again if this sample's document mentions it."""
        match = _PHRASE.match(self._spell(phrase.partition(BREAK)[0]))
        assert match is not None
        quote, words = match.groups()
        is_mentioned = len(words) > 2 and words.lower() in self._document
        if len(self._votes) > _MAX_PHRASES:
            self._votes.clear()
        votes = self._votes[phrase] = _MENTIONED if is_mentioned else _UNMENTIONED if quote else 1.0
        return votes
