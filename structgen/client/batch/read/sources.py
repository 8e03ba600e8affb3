"""Making any source a plain file that can be read more than once."""

from __future__ import annotations

import gzip
import lzma
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from structgen.client.errors import InputError

_UNPACKERS: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\x00": lzma.open}


def inner_suffix(source: str | Path) -> str:
    """The suffix that tells a file's format: ".csv" for `rows.CSV` and for `rows.csv.gz`."""
    path = Path(source)
    return (path.with_suffix("") if path.suffix.lower() in (".gz", ".xz") else path).suffix.lower()


def first_bytes(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


@contextmanager
def plain_file(source: str) -> Iterator[Path]:
    """The source itself, or a temporary copy of what a pipe gives or a gzip or xz file holds."""
    with ExitStack() as stack:
        path = Path(source)
        if source == "-":
            path = _copy(sys.stdin.buffer, stack)
        elif not path.is_file():
            path = _copy(stack.enter_context(path.open("rb")), stack)
        head = first_bytes(path, 8)
        if unpack := next((unpack for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), None):
            try:
                path = _copy(stack.enter_context(unpack(path)), stack)
            except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
                raise InputError(f"it cannot be unpacked, as it is damaged or cut off ({error})") from None
        yield path


def _copy(stream: BinaryIO, stack: ExitStack) -> Path:
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="structgen-")), "input")
    with path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return path
