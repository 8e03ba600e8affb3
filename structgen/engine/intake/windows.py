"""Tokenizing a long text in overlapping windows.

In one piece it takes hundreds of times its size in memory, and the GIL is held while that is read and freed.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

WINDOW_CHARS = 1 << 16
_OVERLAP_TOKENS = 128


def windowed_ids(backend: Any, text: str) -> Iterator[list[int]]:
    """The ids that a `tokenizers.Tokenizer` gives the whole text, in runs, with no special token added.

    A window begins at a token of the one before. Near its edges either may be wrong, so they are joined in the middle
    of their overlap, if they agree there. Where they do not, the earlier window is made longer.
    """
    start, size, taken = 0, WINDOW_CHARS, 0
    ids, begins = encode_window(backend, text, start, size)
    while start + size < len(text):
        joint = len(ids) - _OVERLAP_TOKENS // 2
        if len(ids) - _OVERLAP_TOKENS > taken:
            later = start + begins[-_OVERLAP_TOKENS]
            joint = bisect_left(begins, begins[joint])  # A character may have several tokens.
            next_ids, next_begins = encode_window(backend, text, later, WINDOW_CHARS)
            found = bisect_left(next_begins, start + begins[joint] - later)
            ours = _tokens(ids, begins, joint, start)
            if later + WINDOW_CHARS > start + size and ours == _tokens(next_ids, next_begins, found, later):
                yield ids[taken:joint]
                start, size, taken, ids, begins = later, WINDOW_CHARS, found, next_ids, next_begins
                continue
        size *= 2
        ids, begins = encode_window(backend, text, start, size)
    yield ids[taken:]


def encode_window(backend: Any, text: str, start: int, size: int) -> tuple[list[int], "Begins"]:
    """The ids of a part of a text, and where in that part each begins."""
    (encoding,) = backend.encode_batch([text[start : start + size]], add_special_tokens=False)  # Frees the GIL.
    return encoding.ids, Begins(encoding)


class Begins:
    """Where each token of a window begins. Only a few are ever asked for."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding

    def __len__(self) -> int:
        return len(self._encoding)

    def __getitem__(self, index: int) -> int:
        return self._encoding.token_to_chars(index % len(self))[0]


def _tokens(ids: list[int], begins: Begins, first: int, offset: int) -> list[tuple[int, int]]:
    return [(ids[at], offset + begins[at]) for at in range(first, min(len(ids), first + _OVERLAP_TOKENS // 8))]
