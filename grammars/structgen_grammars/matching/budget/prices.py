"""What a piece of text costs in tokens."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from structgen_grammars.matching import long_text
from structgen_grammars.vocabulary import Vocabulary

_MAX_REMEMBERED = 2048
_MAX_REMEMBERED_BYTES = 128


class Prices:
    """Tokens reach across the ends of a piece, so it is priced between the texts that usually surround it."""

    def __init__(self, vocabulary: Vocabulary, before: bytes = b"", after: bytes = b"") -> None:
        def price(text: bytes) -> tuple[int, int]:
            return len(long_text.encode(vocabulary, before + text + after)), len(text)

        self.vocabulary = vocabulary
        self._price, self._remembered_price = price, lru_cache(_MAX_REMEMBERED)(price)

    def of(self, text: bytes) -> tuple[int, int]:
        """Tokens, and then bytes to break a tie."""
        return (self._remembered_price if len(text) <= _MAX_REMEMBERED_BYTES else self._price)(text)

    def ranked(self, texts: Iterable[bytes | None]) -> list[bytes]:
        """The different texts, cheapest first."""
        different = [text for text in dict.fromkeys(texts) if text is not None]
        return sorted(different, key=self.of) if len(different) > 1 else different

    def cheapest(self, texts: Iterable[bytes | None]) -> bytes | None:
        return next(iter(self.ranked(texts)), None)
