"""A file, what reading it may cost, and what it holds. All is plain data, which goes to a worker and back."""

from __future__ import annotations

import io
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from structgen.client.errors import InputError

BOX_UNITS = 0xFFFF  # A page's width and height, in the numbers of `Page.boxes`.
_BREAK = "\n\n"


@dataclass(frozen=True)
class FileLimits:
    """What one file, with its attachments, may cost. One that needs more fails."""

    seconds: float = 120  # To convert it, or to draw one of its pages.
    memory_mb: int = 2048  # Of the process that does so.
    file_mb: int = 512
    unpacked_mb: int = 512  # An office file is a zip archive.
    characters: int = 20_000_000


@dataclass(frozen=True)
class File:
    """A file on disk or in memory, and how it is to be read."""

    name: str
    source: Path | bytes = field(repr=False)
    encoding: str | None = None  # Of plain text, HTML, and the parts of an e-mail that name none.
    limits: FileLimits = FileLimits()
    stamp: tuple[int, int] | None = None  # The size and time of change that a file on disk must still have.

    def open(self) -> BinaryIO:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")

    def read(self, size: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(size)


@dataclass(frozen=True)
class Page:
    """A page of a PDF or of an image file. That of a scan has an empty span, which no other page shares."""

    number: int  # From 1, in its own file.
    span: tuple[int, int] = (0, 0)  # In the text.
    # Left, top, right and bottom for each character of the span, as an array of type "H". None for a scan.
    boxes: bytes | None = field(default=None, repr=False)
    attachment: str | None = None  # Its file's name in an e-mail, after those of any e-mails that this lies in.

    @property
    def is_scan(self) -> bool:
        return self.boxes is None

    @property
    def title(self) -> str:
        return f"page {self.number}" + (f" of {self.attachment}" if self.attachment else "")


@dataclass(frozen=True)
class Contents:
    """What a file holds."""

    text: str = ""
    pages: tuple[Page, ...] = ()
    unread: tuple[tuple[int, str], ...] = ()  # For each attachment that could not be read, its offset and the cause.
    notices: tuple[str, ...] = ()


def joined(pieces: Iterable[Contents], limits: FileLimits) -> Contents:
    """One after another, with a blank line between each two."""
    texts: list[str] = []
    pages: list[Page] = []
    unread: list[tuple[int, str]] = []
    notices: list[str] = []
    start = 0
    for piece in pieces:
        check_length(start + len(piece.text), limits)
        texts.append(piece.text)
        pages += [replace(page, span=(start + page.span[0], start + page.span[1])) for page in piece.pages]
        unread += [(start + offset, cause) for offset, cause in piece.unread]
        notices += piece.notices
        start += len(piece.text) + len(_BREAK)
    return Contents(_BREAK.join(texts), tuple(pages), tuple(unread), tuple(notices))


def check_length(characters: int, limits: FileLimits) -> None:
    if characters > limits.characters:
        raise InputError(f"its text is longer than the limit of {limits.characters:,} characters")
