"""Turns a closer's proposals into tokens that the real matcher is known to take."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.matching import long_text
from structgen_grammars.matching.budget.closers import Closer
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.matching.matcher import Matcher
from structgen_grammars.vocabulary import Vocabulary

_VARIETY = 12
_DETOUR_VARIETY = 2
_DETOUR_BYTES = bytes(range(0x21, 0x7F)) + b" \n"
_STEPS_PER_TOKEN = 6
_STEPS_PER_REFUSAL = 100


class Scout:
    """Tries tokens ahead of an output. It keeps one fork of the matcher, since forking costs more than going back."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._fork: Matcher | None = None
        self._behind: list[int] = []

    def follow(self, token: int) -> None:
        """Note a token that the matcher has accepted."""
        self._behind.append(token)

    def takes(self, tokens: list[int], work: Work, *, whole: bool) -> bool:
        """Whether the matcher would take the tokens and, with `whole`, could end after them."""
        work.spend(_STEPS_PER_TOKEN * (1 + len(tokens)))
        try:
            if self._fork is None or not all(map(self._fork.accept, self._behind)):
                self._fork = self._matcher.fork()
            self._behind = []
            num_taken = len(list(takewhile(self._fork.accept, tokens)))
            fits = num_taken == len(tokens) and (not whole or self._fork.is_complete())
            self._fork.rollback(num_taken)
        except GrammarLimitError:
            self._fork, fits = None, False
        if not fits:
            work.spend(_STEPS_PER_REFUSAL)
        return fits


class Search:
    """One search for at most `room` tokens that complete the output. Any method may raise OutOfWorkError."""

    def __init__(self, scout: Scout, closer: Closer, vocabulary: Vocabulary, work: Work, room: float) -> None:
        self._scout = scout
        self._closer = closer
        self._vocabulary = vocabulary
        self._work = work
        self._room = room
        self._was_misled = False  # The matcher refused a proposal that was short enough.

    def among(self, lead: list[int], endings: Iterable[bytes]) -> list[int] | None:
        """The `lead`, and then the fewest tokens for one of the endings that holds."""
        for tokens in sorted((lead + tokens for ending in endings for tokens in self._spellings(ending)), key=len):
            if len(tokens) <= self._room:
                if self._scout.takes(tokens, self._work, whole=True):
                    return tokens
                self._was_misled = True
        return None

    def shortest(self, lead: list[int], state: Any) -> list[int] | None:
        """The same for the closer's best endings. `state` is the closer's after the lead."""
        return self.among(lead, self._closer.endings(state, 1, self._work))

    def thorough(self, lead: list[int], state: Any) -> list[int] | None:
        """The same, with other endings and then detours where the best ones are wrong rather than too long."""
        for variety in (1, _VARIETY):
            endings = self._closer.endings(state, variety, self._work)
            if (found := self.among(lead, endings)) is not None or (endings and not self._was_misled):
                return found
        return self._by_detour(lead, state)

    def _by_detour(self, lead: list[int], state: Any) -> list[int] | None:
        """Breadth first over the bytes that the matcher takes, asking the closer again after each."""
        pending = deque([(b"", state)])
        while pending:
            detour, state = pending.popleft()
            for byte in self._next_bytes(lead + self._vocabulary.encode(detour)):
                after: Any = self._closer.read(state, byte, self._work)
                if after is None:
                    continue
                endings = [detour + byte + end for end in self._closer.endings(after, _DETOUR_VARIETY, self._work)]
                self._was_misled = False
                if (found := self.among(lead, endings)) is not None:
                    return found
                if self._was_misled or not endings:
                    pending.append((detour + byte, after))
        return None

    def _next_bytes(self, tokens: list[int]) -> Iterator[bytes]:
        for byte in (bytes([byte]) for byte in _DETOUR_BYTES if len(tokens) < self._room):
            token = self._vocabulary.byte_tokens.get(byte)
            if token is not None and self._scout.takes([*tokens, token], self._work, whole=False):
                yield byte

    def _spellings(self, ending: bytes) -> list[list[int]]:
        """As text, and with its own token for each marker that it names."""
        if (spellings := self._work.spellings.get(ending)) is None:
            self._work.spend(10 + len(ending) // 2)
            spellings = self._work.spellings[ending] = [long_text.encode(self._vocabulary, ending)]
            parts = self._vocabulary.split_at_markers(ending.decode(errors="surrogateescape"), control=True)
            if len(parts) > 1:
                spellings.append(self._vocabulary.encode_parts(parts))
        return spellings
