"""The parts of an assistant's message, as they are read from the model's text."""

from typing import Literal, NamedTuple


class Piece(NamedTuple):
    """A "call" holds a function's name, and the "arguments" after it belong to that call.

    Arguments in a style other than JSON come whole, as one "styled" piece, until they are turned into JSON. A "gap"
    is content that the model did not write, between a remark and the answer.
    """

    kind: Literal["reasoning_content", "content", "gap", "call", "arguments", "styled"]
    text: str
    skipped: str = ""  # Before content: the calls and markup since the last content.
