"""Reading a file of any format. All of these block, and raise an InputError with the cause but not the file's name."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from structgen.client.errors import InputError
from structgen.client.files.contents import Contents, File, FileLimits, Page, check_length
from structgen.client.files.kinds import kind_of
from structgen.client.files.texts import plain_text
from structgen.client.files.workers import WORKERS, TransientError


def file_at(path: str | os.PathLike[str], encoding: str | None = None, limits: FileLimits | None = None) -> File:
    """A file on disk, as it is now."""
    with _reasons():
        return File(Path(path).name, Path(path).absolute(), encoding, limits or FileLimits(), _stamp(Path(path)))


def read_bytes(content: bytes, name: str, limits: FileLimits | None = None) -> Contents:
    """What a file holds, given its bytes and its name."""
    return read(File(name, content, limits=limits or FileLimits()))


def read(file: File) -> Contents:
    """What a file holds: some text, or at least one scanned page."""
    with _reasons():
        size = len(file.source) if isinstance(file.source, bytes) else file.source.stat().st_size
        if size > file.limits.file_mb * 2**20:
            raise InputError(f"it has {size / 2**20:,.0f} MB, more than the limit of {file.limits.file_mb} MB")
        if not size:
            raise InputError("it is empty")
        is_plain = kind_of(file) == "text"
        check_length(size // 4 if is_plain else 0, file.limits)  # No character has more bytes.
        contents = plain_text(file) if is_plain else WORKERS.call("convert", file)
    check_length(len(contents.text), file.limits)
    if not contents.text.strip() and not any(page.is_scan for page in contents.pages):
        cause = "it is empty" if is_plain else "it holds no text; if it shows a picture of some, save it as a PDF"
        raise InputError(contents.unread[0][1] if contents.unread else cause)
    return contents


def page_image(file: File, page: Page) -> bytes:
    """A page of a file that was read, as a JPEG file. `Page.boxes` are shares of its width and height."""
    with _reasons():
        if isinstance(file.source, Path) and file.stamp not in (None, _stamp(file.source)):
            raise TransientError("the file has changed since it was read")
        return WORKERS.call("draw", file, page.number, page.attachment)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise InputError("it is not a regular file")
    return status.st_size, status.st_mtime_ns


@contextmanager
def _reasons() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TransientError(error.strerror or str(error)) from None
