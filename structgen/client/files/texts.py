"""Plain text and HTML."""

from __future__ import annotations

import re

from structgen.client.encodings import decode
from structgen.client.extras import needing
from structgen.client.files.contents import Contents, File

_NOT_SHOWN = ["iframe", "object", "video", "audio", "canvas"]  # What they hold is for a browser that lacks them.
_PRE_OR_LINE_END = re.compile(r"(?is)(<pre\b.*?(?:</pre|\Z))|[\r\n]")


def plain_text(file: File) -> Contents:
    notices: list[str] = []
    text = decode(file.read(), file.name, notices.append, file.encoding)
    return Contents(with_plain_line_ends(text), notices=tuple(notices))


def with_plain_line_ends(text: str) -> str:
    return re.sub("\r\n?", "\n", text)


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
    return (reader.convert(_unwrapped(markup), options).content or "").strip()


def _unwrapped(markup: str) -> str:
    """Word and Outlook wrap their markup's lines, in a name or a cell too, and the reader would keep those breaks."""
    if re.search(r"(?i)white-space\s*:\s*(pre|break-spaces)", markup):  # A browser then shows some of them.
        return markup
    return _PRE_OR_LINE_END.sub(lambda match: match[1] or " ", markup)
