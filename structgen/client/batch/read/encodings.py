"""Finding out how a text file is encoded."""

from __future__ import annotations

import codecs
import re
from collections import Counter
from pathlib import Path

from structgen.client.errors import InputError

WINDOWS_1252 = "cp1252"
UNDECODED = re.compile("[\ud800-\udfff]")  # What `surrogateescape` leaves in the place of a bad byte.

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTAINERS = {
    b"PK\x03\x04": "an Office or zip file",
    b"\xd0\xcf\x11\xe0": "an Office file",
    b"%PDF-": "a PDF",
    b"PAR1": "a Parquet file",
    b"\x1f\x8b": "compressed",
    b"\xfd7zXZ": "compressed",
}
_HEAD_BYTES = 4096
_HIGH_RUN = re.compile(rb"[\x80-\xff]+")


def detect_encoding(path: Path, given: str | None = None) -> str:
    """The encoding to read a file with. A byte-order mark outranks the one given. Raises where it is in doubt."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    for magic, kind in _CONTAINERS.items():
        if head.startswith(magic):
            raise InputError(f"it is {kind}, not text; save or unpack it as text, CSV or JSON Lines")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    return given or _unmarked_utf16(head) or _eight_bit_encoding(path)


def _unmarked_utf16(head: bytes) -> str | None:
    """UTF-16 shows by the zeros in its spaces and Latin letters, which all fall on even or all on odd offsets."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 8 * min(even, odd), 2):
        return "utf-16-be" if even > odd else "utf-16-le"
    if even and odd and sum(0 < byte < 9 for byte in head) > len(head) // 100:
        raise InputError("it is a binary file, not text")
    return None


def _eight_bit_encoding(path: Path) -> str:
    seen: Counter[str] = Counter()
    with path.open(encoding="latin-1") as lines:  # Bytes as they are, with any kind of line end.
        for line in lines:
            if not line.isascii():
                seen.update(_evidence(line.encode("latin-1")))
    if seen["utf8_characters"] >= seen["bad_bytes"]:
        return "utf-8"  # With at worst a few damaged rows, which fail one by one.
    if seen["bytes_in_words"] > seen["bad_bytes"] / 5:
        raise InputError(
            "it is neither UTF-8 nor, by the look of it, Windows-1252; "
            "name its encoding with --encoding (cp1251, shift_jis, gbk, ...)"
        )
    return "utf-8" if seen["utf8_lines"] else WINDOWS_1252


def _evidence(line: bytes) -> dict[str, int]:
    text = line.decode(errors="surrogateescape")
    bad = len(UNDECODED.findall(text))
    good = len(text) - len(text.encode("ascii", errors="ignore")) - bad
    if not bad:
        return {"utf8_characters": good, "utf8_lines": 1}
    # Western text has its accents one or two at a time. Whole words of high bytes are another script.
    words = sum(len(run) for run in _HIGH_RUN.findall(line) if len({byte for byte in run if byte != 0xA0}) > 3)
    return {"utf8_characters": good, "bad_bytes": bad, "bytes_in_words": words}
