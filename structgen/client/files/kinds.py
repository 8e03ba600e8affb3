"""Which format a file has. Its first bytes outrank its name, since programs save HTML as .xls and RTF as .doc."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import Literal

from structgen.client.files.contents import File

Kind = Literal["pdf", "picture", "office", "rtf", "html", "mail", "text"]

_SUFFIXES: dict[Kind, str] = {
    "pdf": ".pdf",
    "picture": ".bmp .gif .jpeg .jpg .png .tif .tiff .webp",
    "office": ".docx .docm .pptx .pptm .xlsx .xlsm .doc .ppt .xls .odt .ods",
    "rtf": ".rtf",
    "html": ".html .htm .xhtml",
    "mail": ".eml .mbox .mht .mhtml",
}
_KIND_OF_SUFFIX = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
_OPENINGS: dict[Kind, bytes] = {
    "pdf": rb"%PDF-",
    "picture": rb"\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]",
    "office": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "rtf": rb"\{\\rtf",
    "html": rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html[\s>])",
    # Headers, among them one that no person types: a memo may well begin with "From:" and "Subject:".
    "mail": rb"(?i)(From .*\n)?([\w-]+:.*\n([ \t].*\n)*)*(MIME-Version|Content-Transfer-Encoding|Return-Path):",
}
_HEAD_BYTES = 2**14  # A mail's route and signatures come first.


def kind_of(file: File) -> Kind:
    head = file.read(_HEAD_BYTES)
    named = _KIND_OF_SUFFIX.get(suffix_of(file), "text")
    found = next((kind for kind, opening in _OPENINGS.items() if re.match(opening, head)), named)
    if found == "office" and suffix_of(file) in (".xls", ".doc") and not re.match(_OPENINGS["office"], head):
        return "text"  # Many a program gives its plain text these names.
    return named if (found, named) == ("html", "pdf") else found  # A failed download, whose text is not the PDF's.


def suffix_of(file: File) -> str:
    return PurePath(file.name).suffix.lower()
