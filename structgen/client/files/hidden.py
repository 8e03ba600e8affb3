"""Taking out of an office file what its program does not show, and xberg would read."""

from __future__ import annotations

import io
import re
import zipfile
from collections.abc import Callable
from typing import Any
from xml.dom import minidom

_ON = ("1", "true", "on")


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
    (r"word/(document|header|footer|footnotes)\d*\.xml", rb"<w:vanish", _runs),
    (r"ppt/slides/[^/]+\.xml", rb' show="[0f]', _shapes),
    (r"xl/worksheets/[^/]+\.xml", rb' hidden="[1t]', _cells),
]


def without_hidden(archive: zipfile.ZipFile) -> bytes | None:
    """The file without its hidden text, slides, rows and columns. None if it has none."""
    changed = {}
    for name in archive.namelist():
        for parts, sign, find in _RULES:
            if re.fullmatch(parts, name) and re.search(sign, content := archive.read(name)):
                part = minidom.parseString(content)
                for element in dict.fromkeys(find(part)):
                    element.parentNode.removeChild(element)
                changed[name] = part.toxml("utf-8")
    if not changed:
        return None
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as copy:
        for name in archive.namelist():
            copy.writestr(name, changed.get(name) or archive.read(name))
    return buffer.getvalue()
