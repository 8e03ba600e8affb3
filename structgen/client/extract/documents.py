"""Documents, and their images as the server takes them."""

from __future__ import annotations

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from structgen.client.errors import InputError


@dataclass(frozen=True)
class Document:
    """A text with images. An image is a path, the bytes of an image file, a `data:` URL or a Pillow image."""

    text: str = ""
    images: Sequence[Any] = ()


class ImageData(str):
    """An image as `image_data` of /generate spells it. It is passed on unread, for the server to judge."""


def as_document(item: str | Document, images: Sequence[Any] = ()) -> Document:
    """Check what a caller passed as a document, and give it with its images in base64."""
    document = item if isinstance(item, Document) else Document(item)
    if not isinstance(document.text, str):
        raise InputError(f"a document must be a str or a Document, not {type(document.text).__name__}")
    encoded = [_base64(image) for image in (*_listed(document.images), *_listed(images))]
    if not encoded and not document.text.strip():
        raise InputError("the document is empty")
    try:
        document.text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the document holds half of a surrogate pair at offset {error.start}") from None
    return Document(document.text, encoded)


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
