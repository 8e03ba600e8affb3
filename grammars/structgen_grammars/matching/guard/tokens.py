"""A vocabulary, indexed for the guard's questions."""

import re
from bisect import bisect_left
from os.path import commonprefix
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import cached

from structgen_grammars.matching.matcher import Mask
from structgen_grammars.vocabulary import Vocabulary

_WHITESPACE = b" \t\r\n"
_BEGINS_ENTRY = re.compile(rb',\s*(?:"[\s\S]|[^\s"])')
_LEAVES_AN_ENTRY = re.compile(rb'[\[{][^\]},][\s\S]*,|:[\s\S]*,\s*"[\s\S]*"')


class TokenIndex:
    """The text tokens in byte order, so that those with a common beginning are a range."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        texts = vocabulary.text_bytes
        blank = [token for token, text in enumerate(texts) if text and not text.strip(_WHITESPACE)]
        order = sorted((token for token, text in enumerate(texts) if text), key=texts.__getitem__)
        self._texts = [texts[token] for token in order]
        self._ids = np.array(order, dtype=np.int64)
        self._next_bytes: dict[bytes, list[bytes]] = {}
        self._printed = [text for text in self._texts if text.strip(_WHITESPACE)]
        self.not_blank = ~vocabulary.mask_of(blank)
        commas = [(token, text) for token, text in enumerate(texts) if b"," in text]
        # Tokens that can reach a further entry, by whether the reader is in a string and whether they begin that entry.
        self.restarts = {
            (in_string, begins): Tokens(
                [
                    (token, text)
                    for token, text in commas
                    if b"," in (tail := text.partition(b'"')[2] if in_string else text)
                    and bool(_BEGINS_ENTRY.search(tail)) == begins
                ]
            )
            for in_string in (False, True)
            for begins in (False, True)
        }
        # Tokens long enough to finish one entry and then repeat it, so the text before them shows no risk.
        self.sweeping = Tokens([(token, text) for token, text in commas if _LEAVES_AN_ENTRY.search(text)])
        self.sweeping_keys = Tokens(
            [pair for pair in self.sweeping.pairs if re.search(rb':.*,.*".*"', pair[1], re.DOTALL)]
        )
        # The keys that one token can hold with both their quotes, and the ends of keys that one token can close.
        self.short_keys = {key for text in texts if text.count(b'"') > 1 for key in _quoted_parts(text)}
        self.endings = {text[:at] for text in texts if b'"' in text for at, byte in enumerate(text) if byte == ord('"')}

    def longest_beginning(self, text: bytes) -> int:
        """How much of the text some token begins with."""
        at = bisect_left(self._texts, text)
        return max(len(commonprefix([text, near])) for near in self._texts[max(0, at - 1) : at + 1])  # noqa: RUF071

    def next_bytes(self, beginning: bytes) -> list[bytes]:
        """The bytes that follow `beginning` in tokens that are not all whitespace."""
        if beginning not in self._next_bytes:
            longer = self._printed[slice(*_range(self._printed, beginning))]
            self._next_bytes[beginning] = sorted({text[len(beginning) :][:1] for text in longer} - {b""})
        return self._next_bytes[beginning]

    def forbid(self, beginning: bytes, mask: Mask) -> None:
        """Clear the bits of the tokens that begin so."""
        ids = self._ids[slice(*_range(self._texts, beginning))]
        np.bitwise_and.at(mask.view(np.uint32), ids >> 5, ~(np.uint32(1) << (ids & 31).astype(np.uint32)))


class Tokens:
    """Some tokens, with their texts."""

    def __init__(self, pairs: list[tuple[int, bytes]]) -> None:
        self.pairs = pairs
        ids = np.array([token for token, _ in pairs], dtype=np.int64)
        self._words, self._bits = ids >> 5, (np.uint32(1) << (ids & 31).astype(np.uint32)).view(np.int32)

    def allowed_by(self, mask: Mask) -> list[bytes]:
        """The texts of those that the mask allows."""
        return [self.pairs[index][1] for index in (mask[self._words] & self._bits).nonzero()[0].tolist()]


def _range(texts: list[bytes], beginning: bytes) -> tuple[int, int]:
    return bisect_left(texts, beginning), bisect_left(texts, beginning + b"\xff\xff")


def _quoted_parts(text: bytes) -> list[bytes]:
    quotes = [at for at, byte in enumerate(text) if byte == ord('"')]
    return [text[start : end + 1] for start in quotes for end in quotes if start < end]


@cached(WeakKeyDictionary(), key=lambda vocabulary: vocabulary)
def token_index(vocabulary: Vocabulary) -> TokenIndex:
    """The vocabulary's index, built once."""
    return TokenIndex(vocabulary)
