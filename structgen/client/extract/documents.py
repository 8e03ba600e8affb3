"""Documents, and their images as the server takes them."""

from __future__ import annotations

import base64
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from structgen.client.errors import InputError
from structgen.client.files.contents import Contents, File, FileLimits
from structgen.client.files.reading import file_at, read


@dataclass(frozen=True)
class Document:
    """A text with images. An image is a path, the bytes of an image file, a `data:` URL or a Pillow image."""

    text: str = ""
    images: Sequence[Any] = ()

    @staticmethod
    def from_file(
        path: str | os.PathLike[str], *, encoding: str | None = None, limits: FileLimits | None = None
    ) -> Document:
        """The text that a person sees in a PDF, office file, web page, e-mail or text file, and any scanned pages.

        Those are drawn when the model comes to them, so the file must stay until then. Raises an InputError.
        """
        with _naming(os.fspath(path)):
            return _with_warnings(FileDocument.of(file_at(path, encoding, limits)))

    @staticmethod
    def from_bytes(
        content: bytes, name: str, *, encoding: str | None = None, limits: FileLimits | None = None
    ) -> Document:
        """`from_file`, for a file in memory. Where its bytes do not show its format, the end of its name does."""
        with _naming(name):
            return _with_warnings(FileDocument.of(File(name, content, encoding, limits or FileLimits())))


@dataclass(frozen=True, kw_only=True)
class FileDocument(Document):
    """A document that was read from a file."""

    file: File
    contents: Contents = field(repr=False)

    def __post_init__(self) -> None:
        if self.text != self.contents.text:
            raise InputError("a file's text cannot be changed, as its pages refer to it; make a new Document(text)")

    @classmethod
    def of(cls, file: File) -> FileDocument:
        contents = read(file)
        return cls(contents.text, file=file, contents=contents)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None


def _with_warnings(document: FileDocument) -> Document:
    for notice in document.contents.notices:
        warnings.warn(notice.replace("--encoding", "encoding="), stacklevel=3)
    return document


class ImageData(str):
    """An image as `image_data` of /generate spells it. It is passed on unread, for the server to judge."""


def as_document(item: str | Document, images: Sequence[Any] = ()) -> Document:
    """Check what a caller passed as a document, and give it with its images in base64."""
    document = item if isinstance(item, Document) else Document(item)
    if not isinstance(document.text, str):
        raise InputError(f"a document must be a str or a Document, not {type(document.text).__name__}")
    encoded = [_base64(image) for image in (*_listed(document.images), *_listed(images))]
    if not (encoded or document.text.strip() or isinstance(document, FileDocument)):
        raise InputError("the document is empty")
    try:
        document.text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the document holds half of a surrogate pair at offset {error.start}") from None
    return replace(document, images=encoded) if isinstance(document, FileDocument) else Document(document.text, encoded)


def _listed(images: Any) -> Sequence[Any]:
    return images if isinstance(images, list | tuple) else [images]


def _base64(image: Any) -> str:
    if isinstance(image, ImageData) or (isinstance(image, str) and image.startswith("data:")):
        return image
    return base64.b64encode(_file_bytes(image)).decode()


def _file_bytes(image: Any) -> bytes:
    if isinstance(image, bytes):
        return image
    if isinstance(image, str | os.PathLike):
        try:
            return Path(image).read_bytes()
        except OSError as error:
            raise InputError(f"cannot read the image {str(image)[:200]}: {error.strerror}") from None
    if hasattr(image, "save"):
        return _png(image)
    raise InputError(f"an image must be a path, bytes, a data: URL or a Pillow image, not {type(image).__name__}")


def _png(image: Any) -> bytes:
    """A Pillow image's current frame, turned upright, since the tag that says how is not saved."""
    from PIL import ImageOps

    buffer = io.BytesIO()
    try:
        upright = ImageOps.exif_transpose(image)
        is_png_mode = upright.mode in ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
        (upright if is_png_mode else upright.convert("RGB")).save(buffer, format="PNG")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the image: {error}") from None
    return buffer.getvalue()
