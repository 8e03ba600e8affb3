"""Plain text and HTML."""

from __future__ import annotations

import re

from structgen.client.encodings import decode
from structgen.client.extras import needing
from structgen.client.files.contents import Contents, File

_NOT_SHOWN = ["iframe", "object", "video", "audio", "canvas"]  # What they hold is for a browser that lacks them.


def plain_text(file: File) -> Contents:
    notices: list[str] = []
    text = decode(file.read(), file.name, notices.append, file.encoding)
    return Contents(re.sub("\r\n?", "\n", text), notices=tuple(notices))


def html_text(markup: str) -> str:
    """xberg's own HTML reader, which xberg itself can only ask for Markdown."""
    with needing("reading HTML"):
        import html_to_markdown as reader

    options = reader.ConversionOptions(
        output_format="plain",
        skip_images=True,
        extract_metadata=False,
        exclude_selectors=_NOT_SHOWN,
        preprocessing=reader.PreprocessingOptions(enabled=False),  # It would drop forms and all that looks like a menu.
    )
    return (reader.convert(markup, options).content or "").strip()
