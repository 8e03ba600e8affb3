"""What a piece of text costs in tokens."""

from __future__ import annotations

from collections.abc import Iterable

from structgen_grammars.vocabulary import Vocabulary

_MAX_REMEMBERED = 2048
_MAX_REMEMBERED_BYTES = 128


class Prices:
    """Tokens reach across the ends of a piece, so it is priced between the texts that usually surround it."""

    def __init__(self, vocabulary: Vocabulary, before: bytes = b"", after: bytes = b"") -> None:
        self._vocabulary = vocabulary
        self._before, self._after = before, after
        self._known: dict[bytes, tuple[int, int]] = {}

    def of(self, text: bytes) -> tuple[int, int]:
        """Tokens, and then bytes to break a tie."""
        price = self._known.get(text)
        if price is None:
            price = len(self._vocabulary.encode(self._before + text + self._after)), len(text)
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            if len(text) <= _MAX_REMEMBERED_BYTES:
                self._known[text] = price
        return price

    def ranked(self, texts: Iterable[bytes | None]) -> list[bytes]:
        """The different texts, cheapest first."""
        different = [text for text in dict.fromkeys(texts) if text is not None]
        return sorted(different, key=self.of) if len(different) > 1 else different

    def cheapest(self, texts: Iterable[bytes | None]) -> bytes | None:
        return next(iter(self.ranked(texts)), None)
