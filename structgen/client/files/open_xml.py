"""Taking out of an office file what xberg would put in its text, though its program shows no such text."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable
from typing import Any
from xml.dom import minidom

_ON = ("1", "true", "on")
_WORD_TEXT = r"word/(document|header|footer|footnotes)\d*\.xml"
# In a table's cell, xberg writes these as Markdown, even in the middle of a number.
_MARKED_UP = re.compile(rb"<w:(?:b|i|u|d?strike|highlight|vertAlign|commentReference)\b[^>]*/>|</?w:hyperlink\b[^>]*>")


def _runs(part: Any) -> list[Any]:
    marks = [mark for mark in part.getElementsByTagName("w:vanish") if mark.getAttribute("w:val") in ("", *_ON)]
    return [run for mark in marks if (run := mark.parentNode.parentNode).tagName == "w:r"]


def _shapes(part: Any) -> list[Any]:
    is_hidden = part.documentElement.getAttribute("show") not in ("", *_ON)
    return [shape for tree in part.getElementsByTagName("p:spTree") if is_hidden for shape in tree.childNodes]


def _cells(part: Any) -> list[Any]:
    hidden = [column for column in part.getElementsByTagName("col") if column.getAttribute("hidden") in _ON]
    ranges = [range(int(column.getAttribute("min")), int(column.getAttribute("max")) + 1) for column in hidden]
    return [
        cell
        for cell in part.getElementsByTagName("c")
        if cell.parentNode.getAttribute("hidden") in _ON or any(_column(cell) in columns for columns in ranges)
    ]


def _column(cell: Any) -> int:
    letters = cell.getAttribute("r").rstrip("0123456789")
    return sum((ord(letter) - ord("@")) * 26**place for place, letter in enumerate(reversed(letters)))


# The parts, a sign that one may hide something, and what that is.
_RULES: list[tuple[str, bytes, Callable[[Any], list[Any]]]] = [
    (_WORD_TEXT, rb"<w:vanish", _runs),
    (r"ppt/slides/[^/]+\.xml", rb' show="[0f]', _shapes),
    (r"xl/worksheets/[^/]+\.xml", rb' hidden="[1t]', _cells),
]


def as_shown(archive: zipfile.ZipFile) -> bytes:
    """The file without its hidden text, slides, rows and columns, and without the styles of Word's letters."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as copy:
        for name in dict.fromkeys(archive.namelist()):
            copy.writestr(name, _shown(name, archive.read(name)))
    return buffer.getvalue()


def _shown(name: str, content: bytes) -> bytes:
    for parts, sign, find in _RULES:
        if re.fullmatch(parts, name) and re.search(sign, content):
            part = minidom.parseString(content)
            for element in dict.fromkeys(find(part)):
                element.parentNode.removeChild(element)
            content = part.toxml("utf-8")
    return _MARKED_UP.sub(b"", content) if re.fullmatch(_WORD_TEXT, name) else content
