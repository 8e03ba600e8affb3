"""How an earlier release may have decoded a row, so that a job which it began does not take the row for edited."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from structgen.client.batch.read.rows import Row

_ONCE_GUESSED = ("cp1252", "utf-8")  # For a file with no byte-order mark that is not UTF-16.


def with_earlier_decodings(row: Row, encoding: str) -> Row:
    """The row of a file that is guessed to be in `encoding`, with what else its bytes were once read as."""
    if encoding.startswith("utf") and (encoding != "utf-8" or row.is_decoded()):
        return row
    others = (other for reading in (row, *row.earlier) for other in _decodings(reading, encoding))
    return replace(row, earlier=(*row.earlier, *others))


def _decodings(row: Row, encoding: str) -> Iterator[Row]:
    def recoded(text: str, other: str) -> str:
        return text.encode(encoding, "surrogateescape").decode(other)

    has_id_in_file = isinstance(row.id, str) and row.id != row.place  # Else it is a number, or the file's name.
    for other in _ONCE_GUESSED:
        with suppress(UnicodeError):  # Then the row failed, and has no record to keep.
            row_id, text = recoded(row.id, other) if has_id_in_file else row.id, recoded(row.text, other)
            if (row_id, text) != (row.id, row.text):
                yield Row(row.place, row_id, text)
