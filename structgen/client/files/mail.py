"""An e-mail as a mail program shows it: the heading, the body, and the files that came with it."""

from __future__ import annotations

import email
import email.policy
import mimetypes
import re
from collections.abc import Iterator
from dataclasses import replace
from email.message import EmailMessage
from itertools import count
from typing import Any

from structgen.client.encodings import decode
from structgen.client.errors import InputError
from structgen.client.files.contents import Contents, File
from structgen.client.files.texts import html_text, with_plain_line_ends

_HEADING = ("From", "To", "Cc", "Date", "Subject")
_SIGNATURES = ("pkcs7-signature", "x-pkcs7-signature", "pgp-signature", "pgp-keys")
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
_NEXT_IN_MAILBOX = rb"\n\r?\nFrom \S+ .*\d\d:\d\d.*\n[\w-]+:"
# What mail programs mean by these names of character sets. The first two say nothing.
_MEANT = {"us-ascii": None, "unknown-8bit": None, "iso-8859-1": "cp1252", "gb2312": "gb18030"}


def parts_of(file: File) -> Iterator[Contents | File]:
    """What an e-mail shows, and its attachments, in order. Each of those has a name of its own, with no slash."""
    content = file.read().removeprefix(b"\xef\xbb\xbf").lstrip()
    if content.startswith(b"From ") and re.search(_NEXT_IN_MAILBOX, content):
        raise InputError("it is a mailbox of several e-mails; save each as an .eml file")
    message = email.message_from_bytes(content, policy=email.policy.default)
    if not any(name in message for name in (*_HEADING, "Content-Type")):
        raise InputError("it is not an e-mail: it begins with no header such as From or Subject")
    if message.get_content_type() in _ENCRYPTED:
        raise InputError("the e-mail is encrypted or sealed; save its text and attachments from a mail program")
    yield Contents("\n".join(f"{name}: {message[name]}" for name in _HEADING if message[name]))
    names: set[str] = set()
    for part in _shown(message):
        if _is_body(part):
            yield _body(part, file)
        else:
            names.add(name := _name(part, names))
            yield replace(file, name=name, source=_bytes(part), encoding=_charset(part, file), stamp=None)
    if any(type(defect).__name__ == "CloseBoundaryNotFoundDefect" for defect in message.defects):
        yield Contents(unread=((0, "the e-mail is cut off"),))


def _shown(part: Any) -> Iterator[EmailMessage]:
    """The parts, but for the other forms of a body, what decorates it, and signatures."""
    kind, inner = part.get_content_type(), list(part.iter_parts())
    if kind == "multipart/alternative":
        forms = [form for form in inner if form.get_content_maintype() == "multipart" or _is_body(form)]
        inner = forms[-1:] or inner  # The richest is the last.
    elif kind == "multipart/related":
        inner[1:] = [one for one in inner[1:] if one.is_attachment() or not _is_resource(one)]
    if part.get_content_maintype() == "multipart" and part.is_multipart():
        for one in inner:
            yield from _shown(one)
    elif part.get_content_subtype() not in _SIGNATURES:
        yield part


def _is_resource(part: EmailMessage) -> bool:
    """A picture in a body, or a style sheet, font or theme of a web page that was saved as one file."""
    return part.get_content_maintype() == "image" or ("Content-Location" in part and not _is_body(part))


def _is_body(part: EmailMessage) -> bool:
    is_text = part.get_content_type() in ("text/plain", "text/html")
    return is_text and not part.is_attachment() and not part.get_filename()


def _body(part: EmailMessage, file: File) -> Contents:
    """One that cannot be read spoils no attachment."""
    notices: list[str] = []
    advice = "save its text from a mail program"
    try:
        text = decode(_bytes(part), file.name, notices.append, _charset(part, file), remedy=advice)
    except InputError as error:
        return Contents(unread=((0, f"the e-mail's body: {error}"),))
    text = html_text(text) if part.get_content_subtype() == "html" else with_plain_line_ends(text).strip()
    return Contents(text, notices=tuple(notices))


def _charset(part: EmailMessage, file: File) -> str | None:
    """The one that the sender named, or else the user."""
    named = part.get_content_charset("us-ascii")
    return _MEANT.get(named, named) or file.encoding


def _bytes(part: Any) -> bytes:
    if part.is_multipart():  # An e-mail that was forwarded whole.
        return b"".join(inner.as_bytes() for inner in part.get_payload())
    return part.get_payload(decode=True) or b""


def _name(part: EmailMessage, taken: set[str]) -> str:
    name = " ".join((part.get_filename() or "").replace("/", "_").split())
    if part.get_content_type() == "message/rfc822":
        name = f"{name.removesuffix('.eml') or 'forwarded'}.eml"
    name = name or f"unnamed{mimetypes.guess_extension(part.get_content_type()) or ''}"
    return next(one for n in count(1) if (one := name if n == 1 else f"({n}) {name}") not in taken)
