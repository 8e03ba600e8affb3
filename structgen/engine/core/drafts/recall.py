"""Searches earlier outputs for what followed some tokens. Records are much alike, so each search is kept."""

import re
from collections import Counter

from structgen.engine.core.drafts.token_text import BREAK, spell
from structgen_grammars import Vocabulary

MATCH_TOKENS = (4, 2, 1)

_MAX_PLACES = 24
_MAX_KEPT = 1024  # Searches, and as many phrases.
_PHRASE_TOKENS = 4
_PHRASE = re.compile(rb'[\s:\[]*("?)([^",\]}]*)')
_MENTIONED, _UNMENTIONED = 12.0, 0.2  # The votes of a value that the document has, and of a string that it lacks.

Vote = tuple[int, float]  # The likeliest next token, and its share of the votes.


class Match:
    """The latest places where the same tokens stood, which vote on the next one."""

    __slots__ = ("mentions", "num_tokens", "onward", "places", "tally", "usual")

    def __init__(self, places: list[int], num_tokens: int) -> None:
        self.places = places
        self.num_tokens = num_tokens
        self.onward: dict[int, Match] = {}
        self.tally: dict[int, float] = {}  # For a document that mentions none of the values.
        self.usual: Vote | None = None  # The same.
        self.mentions: list[tuple[bytes, int, float]] = []  # A value's words, its first token and its further votes.

    def vote(self, document: bytes) -> Vote | None:
        """An earlier value is likelier to come again if this sample's document, in lower case, mentions it."""
        tally = None
        for words, token, votes in self.mentions:
            if words in document:
                tally = tally or self.tally.copy()
                tally[token] += votes
        return _winner(tally) if tally else self.usual


NO_MATCH = Match([], 0)


class Recall:
    """For some outputs, oldest first, as `as_text` gives them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._found: dict[str, Match] = {}
        self._phrases: dict[str, tuple[bytes, float]] = {}
        self._num_kept = 0

    def find(self, output: str, vocabulary: Vocabulary) -> Match:
        """The longest match for the output's last tokens."""
        for size in MATCH_TOKENS:
            if (match := self._found.get(wanted := output[-size:])) is None:
                match = self._found[wanted] = self._match(self._search(wanted), size, vocabulary)
            if match.places:
                return match
        return NO_MATCH

    def follow(self, match: Match, token: int, vocabulary: Vocabulary) -> Match:
        """Those of its places that go on with the token."""
        if (onward := match.onward.get(token)) is None:
            text, char = self.text, chr(token)
            places = [place + 1 for place in match.places if text[place] == char and place + 1 < len(text)]
            onward = match.onward[token] = self._match(places, match.num_tokens + 1, vocabulary)
        return onward

    def _search(self, wanted: str) -> list[int]:
        places: list[int] = []
        rfind, place = self.text.rfind, len(self.text)
        while len(places) < _MAX_PLACES and (found := rfind(wanted, 0, place - 1)) >= 0:
            places.append(place := found + len(wanted))
        return places

    def _match(self, places: list[int], num_tokens: int, vocabulary: Vocabulary) -> Match:
        if self._num_kept == _MAX_KEPT:
            self._found, self._num_kept = {}, 0
        self._num_kept += 1
        if not places:
            return NO_MATCH
        text, match = self.text, Match(places, num_tokens)
        tally = match.tally = dict.fromkeys([ord(text[place]) for place in places], 0.0)
        if len(tally) == 1:
            tally[ord(text[places[0]])] = len(places)
        else:
            for phrase, count in Counter([text[place : place + _PHRASE_TOKENS] for place in places]).items():
                words, votes = self._phrases.get(phrase) or self._read(phrase, vocabulary)
                tally[ord(phrase[0])] += count * votes
                if len(words) > 2:
                    match.mentions.append((words, ord(phrase[0]), count * (_MENTIONED - votes)))
        tally.pop(ord(BREAK), None)
        match.usual = _winner(tally) if tally else None
        return match

    def _read(self, phrase: str, vocabulary: Vocabulary) -> tuple[bytes, float]:
        """The words of the value that a phrase begins, and its votes if a document lacks them."""
        found = _PHRASE.match(spell(phrase.partition(BREAK)[0], vocabulary))
        assert found is not None
        if len(self._phrases) == _MAX_KEPT:
            self._phrases.clear()
        read = self._phrases[phrase] = found[2].lower(), _UNMENTIONED if found[1] else 1.0
        return read


def _winner(tally: dict[int, float]) -> Vote:
    best = max(tally, key=tally.__getitem__)
    return best, tally[best] / (sum(tally.values()) + 0.5)
