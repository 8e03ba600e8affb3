"""Finishes a character that a token has ended in the middle of: in UTF-8, or in a JSON escape."""

import json
from collections.abc import Iterator
from itertools import chain, islice

from structgen_grammars.jsontext.strings import spelt
from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet

_PREFERRED = [(ord(low), ord(high)) for low, high in ("az", "AZ", "09", "#[", "]~")]
_UTF8_SPANS = {2: (0x80, 0x7FF), 3: (0x800, 0xFFFF), 4: (0x10000, 0x10FFFF)}


def some_of(chars: CharSet, count: int) -> list[str]:
    """Characters of the set, those that tokenizers favour first."""
    spans = chain((span for low, high in _PREFERRED for span in charsets.within(chars, low, high)), chars)
    return list(dict.fromkeys(islice(map(chr, charsets.codes(spans)), count)))


def finishes(begun: bytes, chars: CharSet) -> Iterator[tuple[str, bytes]]:
    """Characters of the set whose spelling may begin so, each with the rest of that spelling."""
    for low, high in _escape_spans(begun) if begun.startswith(b"\\") else [_utf8_span(begun)]:
        for char in some_of(charsets.within(chars, low, high), 2):
            escaped = json.dumps(char)[1:-1] if ord(char) > 0xFFFF else f"\\u{ord(char):04x}"
            for spelling in (spelt(char), escaped.encode()):
                if spelling.lower().startswith(begun.lower()):
                    yield char, spelling[len(begun) :]
                    break


def _utf8_span(begun: bytes) -> tuple[int, int]:
    length = 2 + (begun[0] >= 0xE0) + (begun[0] >= 0xF0)
    code = begun[0] & 0x7F >> length
    for byte in begun[1:]:
        code = code << 6 | byte & 0x3F
    open_bits, (least, most) = 6 * (length - len(begun)), _UTF8_SPANS[length]
    return max(least, code << open_bits), min(most, (code + 1 << open_bits) - 1)


def _escape_spans(begun: bytes) -> list[tuple[int, int]]:
    if begun == b"\\":
        return [*((code, code) for code in b'\n\t\r\b\f"\\'), (0, 0x1F), (0x20, 0xFFFF)]
    low, high = _hex_span(begun[2:6])
    if not 0xD800 <= low < 0xDC00:
        return [(low, high)]
    first, last = _hex_span(begun[8:12])
    first, last = max(first, 0xDC00), min(last, 0xDFFF)
    return [(0x10000 + (low - 0xD800 << 10) + first - 0xDC00, 0x10000 + (high - 0xD800 << 10) + last - 0xDC00)]


def _hex_span(digits: bytes) -> tuple[int, int]:
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16)
