"""The inside of a JSON string: how a text is spelt there, and what an unfinished one holds."""

import json
import re
from json.encoder import encode_basestring

_OPEN_UTF8 = re.compile(rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]?|[\xf0-\xf4][\x80-\xbf]{0,2})\Z")
_WHOLE_ESCAPES = re.compile(rb"(?i)(?:[^\\]++|\\[^u]|\\ud[89ab]..\\u....|\\u(?!d[89ab])....)*+")


def quoted(text: str) -> bytes:
    """The text as a JSON string, with only the escapes that it needs."""
    return encode_basestring(text).encode(errors="surrogatepass")


def spelt(text: str) -> bytes:
    """The same without the quotes."""
    return quoted(text)[1:-1]


def open_utf8(data: bytes) -> bytes:
    """The unfinished character at the end, if any."""
    found = _OPEN_UTF8.search(data[-3:])
    return found[0] if found else b""


def split_string(inside: bytes) -> tuple[str, bytes]:
    """The whole characters of an open JSON string, and the beginning of one more. Raises ValueError for other text."""
    whole = _WHOLE_ESCAPES.match(inside)
    assert whole
    end = whole.end() if whole.end() < len(inside) else len(inside) - len(open_utf8(inside))
    return json.loads(f'"{inside[:end].decode()}"'), inside[end:]
