"""How a set of characters is spelt inside a JSON string, as a regex in llguidance's syntax."""

from __future__ import annotations

import json
from functools import lru_cache

from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet

_NEEDS_ESCAPE = charsets.of([(0, 0x1F), *charsets.of_text('"\\')])
_RAW = charsets.invert(_NEEDS_ESCAPE)
_MAX_ESCAPED_RANGES = 12
_LOW_SURROGATE = "[dD][c-fC-F][0-9a-fA-F]{2}"


@lru_cache(maxsize=1024)
def spellings(chars: CharSet, canonical: bool) -> str:
    """A regex that can take a repeat suffix.

    The canonical spelling is that of `json.dumps(ensure_ascii=False)`. Otherwise a set that reaches beyond ASCII
    also has \\u escapes. A single character or an ASCII set has one spelling only, so that its text can be forced.
    """
    raw = tuple(part for low, high in _RAW for part in charsets.within(chars, low, high))
    codes = (code for code in charsets.codes(_NEEDS_ESCAPE) if charsets.contains(chars, code))
    escapes = [json.dumps(chr(code))[2:-1] for code in codes]
    letters = [escape for escape in escapes if len(escape) == 1]
    numbered = charsets.of((int(escape[1:], 16),) * 2 for escape in escapes if len(escape) > 1)
    hexes = [_hex_range(low, high, 4, "") for low, high in numbered]
    is_broad = len(chars) <= _MAX_ESCAPED_RANGES and sum(high - low for low, high in chars) > 0x80
    if is_broad and not canonical:
        letters += "/" * charsets.contains(chars, ord("/"))
        hexes = [_hex_range(low, high, 4, "ABCDEF") for low, high in charsets.within(chars, 0, 0xFFFF)]
        if charsets.within(chars, 0x10000, 0x10FFFF) == ((0x10000, 0x10FFFF),):
            hexes.append(rf"[dD][89abAB][0-9a-fA-F]{{2}}\\u{_LOW_SURROGATE}")
    tails = [_class(charsets.of_text("".join(letters)))] * bool(letters) + [f"u({'|'.join(hexes)})"] * bool(hexes)
    options = [_class(raw)] * bool(raw) + [rf"\\({'|'.join(tails)})"] * bool(tails)
    return f"({'|'.join(options)})" if tails else options[0]


def _class(chars: CharSet) -> str:
    is_single = len(chars) == 1 and chars[0][0] == chars[0][1]
    return charsets.escape(chars[0][0]) if is_single else charsets.spell(chars)


def _hex_range(low: int, high: int, width: int, capitals: str) -> str:
    """The numbers from `low` to `high` in `width` hexadecimal digits."""

    def digits(first: int, last: int) -> str:
        text = "0123456789abcdef"[first : last + 1]
        return _class(charsets.of_text(text + "".join(letter for letter in capitals if letter.lower() in text)))

    if width == 1:
        return digits(low, high)
    unit = 16 ** (width - 1)
    (first, start), (last, end) = divmod(low, unit), divmod(high, unit)
    if first == last:
        return digits(first, first) + _hex_range(start, end, width - 1, capitals)
    options = []
    if start:
        options.append(digits(first, first) + _hex_range(start, unit - 1, width - 1, capitals))
        first += 1
    if end < unit - 1:
        options.append(digits(last, last) + _hex_range(0, end, width - 1, capitals))
        last -= 1
    if first <= last:
        options.append(f"{digits(first, last)}{digits(0, 15)}{{{width - 1}}}")
    return f"({'|'.join(options)})"
