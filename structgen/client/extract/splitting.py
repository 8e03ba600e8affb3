"""Cutting a long text into overlapping chunks at natural boundaries."""

from __future__ import annotations

import re
from collections.abc import Callable

from structgen.client.errors import InputError
from structgen.client.http.steps import Flow

Span = tuple[int, int]

# Best first: paragraphs, lines, sentences, clauses, words. A cut falls at the end of a match.
# The stop after an initial or a short title ("R. J.", "Dr.") ends no sentence.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        r"\n[^\S\n]*+\n\s*+",
        r"\n\s*+",
        r"(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])\.|[!?।؟])[\"'”’)]?\s++|[。！？][」』”]?",
        r"[,;:]\s++|[、，；]",
        r"\s++",
    )
]
_OVERLAP = 0.2  # The share of a chunk, at most, that the next repeats.
_MOST_CHARS_PER_TOKEN = 8  # Bounds what is sent to be counted.


def trimmed(text: str, start: int, end: int) -> Span:
    """A span without the white space at its edges."""
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())


def split(text: str, limit: int, count: Callable[[str], Flow[int]], max_chunks: int | None = None) -> Flow[list[Span]]:
    """Spans of at most `limit` tokens each that together cover all but the white space of the text.

    `max_chunks` is the bound of a server that splits on a caller's behalf.
    """
    spans: list[Span] = []
    start, last = trimmed(text, 0, len(text))
    size = limit * _MOST_CHARS_PER_TOKEN
    chunks = 0
    while True:
        end = last if start + size >= last else _last_boundary(text, start + size // 2, start + size)
        tokens = yield from count(text[start:end])
        if tokens > limit and end - start == 1:
            raise InputError(f"{limit} tokens a chunk are too few to hold one character of the document")
        # Aim a little below the limit at the density just seen, so that most chunks are counted once.
        size = max(1, min(int(0.95 * (end - start) * limit / max(tokens, 1)), limit * _MOST_CHARS_PER_TOKEN))
        if tokens <= limit:
            if text[start:end].strip():
                spans.append(trimmed(text, start, end))
            if end == last:
                return spans
            if (chunks := chunks + 1) == max_chunks:
                raise InputError(
                    f"the text needs more than --max-extract-chunks ({max_chunks}) chunks of {limit} tokens; "
                    "send it in parts, or use the Python client"
                )
            start = _first_boundary(text, end - int((end - start) * _OVERLAP), end)


def _last_boundary(text: str, low: int, high: int) -> int:
    for boundary in _BOUNDARIES:
        if cuts := [match.end() for match in boundary.finditer(text, low, high)]:
            return cuts[-1]
    return high


def _first_boundary(text: str, low: int, high: int) -> int:
    """Where the overlap begins: at a boundary in its first half, so that there is an overlap to speak of."""
    for boundary in _BOUNDARIES:
        if (match := boundary.search(text, low, high)) and match.end() <= (low + high) // 2:
            return match.end()
    match = _BOUNDARIES[-1].search(text, low, high)
    return match.end() if match else low
