"""Which files a job converts. That waits until the model is ready for one, so its row holds only the path."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from structgen.client.batch.read.rows import Row
from structgen.client.errors import InputError
from structgen.client.files.kinds import kind_of
from structgen.client.files.reading import file_at

IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_PAGED_IMAGE_SUFFIXES = (".tif", ".tiff")
_MOST_RAW_BYTES = 16 << 20  # A job is unlikely to have got a record out of more raw markup.


def document_row(path: Path, name: str, encoding: str | None, as_text: Callable[[], Row]) -> Row | None:
    """The row of an image or of a file to convert. None for plain text. `as_text` reads a file as if it were that."""
    suffix = path.suffix.lower()
    if not (size := path.stat().st_size):
        return Row(name, name, problem="it is empty")
    if suffix in IMAGE_SUFFIXES and suffix not in _PAGED_IMAGE_SUFFIXES:
        return Row(name, name, image=str(path))
    if (kind := kind_of(file_at(path))) == "text":
        return None
    earlier = [Row(name, name, image=str(path))] if suffix in _PAGED_IMAGE_SUFFIXES else []
    if kind in ("html", "rtf", "mail") and size <= _MOST_RAW_BYTES:
        with suppress(InputError, UnicodeError):
            raw = as_text()
            earlier = [raw, *raw.earlier]
    encoding = encoding if kind in ("html", "mail") else None  # The other formats name their own.
    return Row(name, name, file=str(path.absolute()), file_bytes=size, encoding=encoding, earlier=tuple(earlier))
