"""Word, PowerPoint, Excel and RTF files as plain text. xberg reads them.

Its own plain text runs a row's cells together, and its Markdown puts marks inside values (`**42**.50`). So the text is
written from its tree of paragraphs and tables.
"""

from __future__ import annotations

import asyncio
import io
import json
import zipfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import xberg

from structgen.client.errors import InputError
from structgen.client.files.contents import File
from structgen.client.files.kinds import suffix_of
from structgen.client.files.open_xml import as_shown

_OPEN_XML = "application/vnd.openxmlformats-officedocument"
_TYPE_OF_MEMBER = {
    "word/": f"{_OPEN_XML}.wordprocessingml.document",
    "ppt/": f"{_OPEN_XML}.presentationml.presentation",
    "xl/": f"{_OPEN_XML}.spreadsheetml.sheet",
}
_TYPE_OF_SUFFIX = {
    ".odt": "application/vnd.oasis.opendocument.text",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".xls": "application/vnd.ms-excel",
}
_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")  # The stream in which Office wraps a file that has a password.
_LAYERS = ("header", "body", "footnote", "footer")
_HIDDEN_SHEET = " (hidden)"  # What xberg puts after its name.


def rtf_text(file: File) -> str:
    content = file.read()
    if not content.startswith(b"{\\rtf") or not content.rstrip(b"\0\t\r\n ").endswith(b"}"):
        raise InputError("it is damaged or cut off, or not RTF")
    return _text(content, "application/rtf", file)


def office_text(file: File) -> str:
    content, mime_type = file.read(), _TYPE_OF_SUFFIX.get(suffix_of(file))
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        if _ENCRYPTED in content:
            raise InputError("it is encrypted; save a copy without its password")
        if suffix_of(file) != ".xls":
            raise InputError("it is in an old format of Office; save it as .docx, .pptx, .xlsx, .eml or PDF")
    else:
        with _archive(content, file) as archive:
            names = archive.namelist()
            found = (kind for start, kind in _TYPE_OF_MEMBER.items() if any(name.startswith(start) for name in names))
            mime_type = next(found, mime_type)
            content = as_shown(archive)
    if mime_type is None:
        raise InputError("it is a zip archive, not a document; unpack it")
    return _text(content, mime_type, file)


def _archive(content: bytes, file: File) -> zipfile.ZipFile:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except zipfile.BadZipFile:
        raise InputError("it is damaged or cut off, or not an office file") from None
    if any(member.flag_bits & 1 for member in archive.infolist()):
        raise InputError("it is encrypted; save a copy without its password")
    if (size := sum(member.file_size for member in archive.infolist())) > file.limits.unpacked_mb * 2**20:
        raise InputError(f"it unpacks to {size / 2**20:,.0f} MB, more than the limit of {file.limits.unpacked_mb} MB")
    if damaged := archive.testzip():  # This also finds a size that is understated.
        raise InputError(f"its part {damaged} is damaged")
    return archive


def _text(content: bytes, mime_type: str, file: File) -> str:
    most = file.limits.unpacked_mb * 2**20
    config = xberg.ExtractionConfig(
        use_cache=False,
        disable_ocr=True,
        enable_quality_processing=False,
        include_document_structure=True,
        max_archive_depth=0,
        # Its own defaults refuse an ordinary sheet of 10,000 rows. The worker's limits hold in their place.
        security_limits=xberg.SecurityLimits(
            max_archive_size=most,
            max_compression_ratio=most,
            max_content_size=most,
            max_iterations=most,
            max_table_cells=file.limits.characters,
        ),
    )
    request = xberg.ExtractInput(kind="bytes", bytes=content, mime_type=mime_type)
    outcome = asyncio.run(xberg.extract(request, config))
    if not outcome.results:
        raise InputError(f"it cannot be read: {outcome.errors[0].message}")
    nodes = outcome.results[0].document.nodes if outcome.results[0].document else []
    body = {str(node.content) for node in nodes if str(node.content_layer) == "body"}  # It repeats an RTF's header.
    nodes = [node for node in nodes if str(node.content_layer) == "body" or str(node.content) not in body]
    nodes.sort(key=lambda node: _LAYERS.index(str(node.content_layer)))
    is_sheet = mime_type.endswith(("sheet", "excel"))
    blocks = _blocks([json.loads(str(node.content)) for node in nodes], is_sheet=is_sheet)
    return "\n\n".join(filter(str.strip, blocks))


def _blocks(nodes: list[dict[str, Any]], *, is_sheet: bool) -> Iterator[str]:
    is_hidden = False
    for kind, run in groupby(nodes, key=lambda node: node["node_type"]):
        texts = []
        for node in run:
            if is_sheet and kind == "heading":
                is_hidden = node["text"].endswith(_HIDDEN_SHEET)
            if not is_hidden and kind != "comment":
                texts.append(_table(node["grid"]) if kind == "table" else node.get("text", ""))
        yield from ["\n".join(texts)] if kind == "list_item" else texts


def _table(grid: dict[str, Any]) -> str:
    """A line for each row that holds anything, with a tab between its cells."""
    rows = [[""] * grid["cols"] for _ in range(grid["rows"])]
    for cell in grid["cells"]:
        rows[cell["row"]][cell["col"]] = " ".join(cell["content"].split())
    return "\n".join("\t".join(row).rstrip() for row in rows if any(row))
