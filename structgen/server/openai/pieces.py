"""The parts of an assistant's message, as they are read from the model's text."""

from typing import Literal, NamedTuple


class Piece(NamedTuple):
    """A "call" holds a function's name, and the "arguments" after it belong to that call."""

    kind: Literal["reasoning_content", "content", "call", "arguments"]
    text: str


def unsettled_start(text: str, marker: str) -> int:
    """Where the tail begins that could still turn out to be whitespace followed by the marker."""
    starts = range(max(len(text) - len(marker) + 1, 0), len(text))
    partial = next((start for start in starts if marker.startswith(text[start:])), len(text))
    return len(text[:partial].rstrip())
