"""Tokens as a string of one character each, so that the methods of `str` can search them with no index."""

import sys
from collections.abc import Iterable

from structgen_grammars import Vocabulary

BREAK = chr(sys.maxunicode)  # Before each output. No token has this id.
OPENING = b"\0\0"  # How that is spelt.


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def spell(text: str, vocabulary: Vocabulary) -> bytes:
    text_bytes = vocabulary.text_bytes
    return b"".join([OPENING if char == BREAK else text_bytes[ord(char)] for char in text])
