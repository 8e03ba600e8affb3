"""The ways to guess a token: copying from a text, recalling earlier outputs, and repeating the sample's own."""

import re
from collections.abc import Hashable
from typing import Protocol

from structgen.engine.core.drafts.history import History
from structgen.engine.core.drafts.recall import MATCH_TOKENS, NO_MATCH
from structgen.engine.core.drafts.speller import Speller
from structgen.engine.core.drafts.token_text import spell
from structgen_grammars import Vocabulary

# A token that may come next, the kind of clue, and a first estimate of how often clues of that kind are right.
Clue = tuple[int, Hashable, float]

_SPACING = bytes.maketrans(b'\n\r\t"\0', b"     ")  # A value's words may stand on several lines, and without quotes.
_MATCH_BYTES = (2, 4, 8, 16)
_NEAR_BYTES = 256
_WORD = re.compile(rb"\s{0,32}\S{0,32}[\r\n]{0,4}")  # Tokenizers do not join its end to what follows.
_WORD_IN_LINE = re.compile(rb"\S{1,32}|\s{1,32}(\S{0,32})")
_TAIL_TOKENS = 12


class Finder(Protocol):
    """Keeps a place in some text that has the same end as the output."""

    def seek(self, output: str) -> None:
        """Look for the last tokens of an output, as `as_text` gives it."""

    def follow(self, token: int) -> bool:
        """Move past a token. False if the text goes on otherwise."""

    def clues(self) -> list[Clue]:
        """What comes next there."""


class Copier:
    """Goes by bytes, since the text and the output may be split into different tokens."""

    def __init__(self, name: str, text: bytes, start: int, vocabulary: Vocabulary, speller: Speller) -> None:
        """What precedes `start`, such as instructions that many prompts share, is searched last."""
        self._name = name
        self._text = text
        self._spaced = text.translate(_SPACING)
        self._start = self._at = start
        self._vocabulary = vocabulary
        self._tokens_of = speller.tokens_of
        self._num_matched = 0  # Bytes before `_at`.
        self._ahead: list[int] = []  # The tokens of the word at `_at`, last first.

    def seek(self, output: str) -> None:
        """Of equal matches it takes the first from about its last place on."""
        text = spell(output[-_TAIL_TOKENS:], self._vocabulary).translate(_SPACING)
        spaced, before = self._spaced, self._at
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
        if not self._ahead and (word := _WORD.match(self._text, at)):
            self._ahead = self._tokens_of(word[0])[::-1]
        if not self._ahead:
            return []
        token, is_own = self._ahead[-1], at > self._start
        ends_line = self._vocabulary.text_bytes[token].endswith((b"\n", b"\r"))
        prior = length / (5.5 if is_own else 12)
        clues: list[Clue] = [(token, (self._name, is_own, length, ends_line), prior)]
        if ends_line and (word := _WORD_IN_LINE.match(self._text, at)):  # Where no line break can stand, a space does.
            joined = self._tokens_of(word[0] if word[1] is None else b" " + word[1])
            clues += [
                (first, ("joined", self._name, is_own, length, word[1] is None), prior / 2) for first in joined[:1]
            ]
        return clues


class Recaller:
    """Goes by the votes of earlier outputs."""

    def __init__(self, history: History, document: bytes, vocabulary: Vocabulary) -> None:
        self._history = history
        self._document = document.translate(_SPACING).lower()
        self._vocabulary = vocabulary
        self._match = NO_MATCH

    def seek(self, output: str) -> None:
        self._match = self._history.recall.find(output, self._vocabulary)

    def follow(self, token: int) -> bool:
        if self._match.places:
            self._match = self._history.recall.follow(self._match, token, self._vocabulary)
        return bool(self._match.places)

    def clues(self) -> list[Clue]:
        if (vote := self._match.vote(self._document)) is None:
            return []
        (token, share), is_long = vote, self._match.num_tokens >= MATCH_TOKENS[0]
        return [(token, (is_long, int(share * share * 6)), share * (0.9 if is_long else 0.4))]


class Echo:
    """Goes by the last place where the same tokens stood in the sample's own output."""

    def __init__(self) -> None:
        self._output = ""
        self._at = self._num_matched = 0

    def seek(self, output: str) -> None:
        self._output, self._num_matched = output, 0
        for size in reversed(MATCH_TOKENS):
            if (found := output.rfind(output[-size:], 0, -1)) < 0:
                break
            self._at, self._num_matched = found + size, size

    def follow(self, token: int) -> bool:
        if not self._num_matched or self._output[self._at] != chr(token):
            return False
        self._output += chr(token)
        self._at += 1
        self._num_matched += 1
        return True

    def clues(self) -> list[Clue]:
        length = min(self._num_matched, 2 * MATCH_TOKENS[0]).bit_length()
        return [(ord(self._output[self._at]), ("echo", length), length / 5)] if length else []
