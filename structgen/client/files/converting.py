"""A worker's tasks: giving each format to its converter."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from structgen.client.errors import InputError
from structgen.client.extras import NotInstalledError, needing
from structgen.client.files import mail
from structgen.client.files.contents import Contents, File, joined
from structgen.client.files.kinds import kind_of
from structgen.client.files.texts import html_text, plain_text

_PAGE_PIXELS = 2_200_000  # A4 at 150 dots an inch.
_MOST_NESTED_MAILS = 20


def convert(file: File, depth: int = 0) -> Contents:
    match kind := kind_of(file):
        case "pdf" | "picture":
            return _paged(file).convert(file)
        case "office" | "rtf":
            with needing("reading an office file"):
                from structgen.client.files import office
            return Contents(office.rtf_text(file) if kind == "rtf" else office.office_text(file))
        case "html":
            markup = plain_text(file)
            return replace(markup, text=html_text(markup.text))
        case "mail":
            if depth == _MOST_NESTED_MAILS:
                raise InputError(f"it lies inside more than {_MOST_NESTED_MAILS} e-mails")
            parts = (_attached(part, depth) if isinstance(part, File) else part for part in mail.parts_of(file))
            return joined((part for part in parts if part != Contents()), file.limits)
    return plain_text(file)


def draw(file: File, number: int, attachment: str | None) -> bytes:
    """A page as a JPEG file."""
    for name in attachment.split("/") if attachment else ():
        file = next(part for part in mail.parts_of(file) if isinstance(part, File) and part.name == name)
    buffer = io.BytesIO()
    _paged(file).draw(file, number, _PAGE_PIXELS).save(buffer, format="JPEG", quality=90)
    return buffer.getvalue()


@contextmanager
def explained() -> Iterator[None]:
    """Make an InputError of whatever a library raises over a file."""
    try:
        yield
    except InputError:
        raise
    except MemoryError:
        raise InputError("there is not enough memory to read it") from None
    except BaseException as error:  # A panic in Rust is no Exception.
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"it cannot be read, and may be damaged: {cause}") from None


def _paged(file: File) -> Any:
    if kind_of(file) == "pdf":
        with needing("reading a PDF"):
            from structgen.client.files import pdf
        return pdf
    with needing("reading an image"):
        from structgen.client.files import pictures
    return pictures


def _attached(file: File, depth: int) -> Contents:
    """An attachment under its name. One that cannot be read spoils only itself."""
    try:
        with explained():
            found = convert(file, depth + 1)
    except NotInstalledError:
        raise
    except InputError as error:
        found = Contents(unread=((0, str(error)),))
    pages = tuple(
        replace(page, attachment="/".join(filter(None, (file.name, page.attachment)))) for page in found.pages
    )
    unread = tuple((offset, f"attachment {file.name}: {cause}") for offset, cause in found.unread)
    heading = [Contents(f"Attachment: {file.name}")] if found.text.strip() else []
    return joined([*heading, replace(found, pages=pages, unread=unread)], file.limits)
