"""Extracting from a file that has pages: its scans are chunks of their own, and its values get their places."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable
from copy import copy
from dataclasses import replace

from structgen.client.errors import InputError
from structgen.client.extract.asking import Asking
from structgen.client.extract.documents import Document, FileDocument, ImageData
from structgen.client.extract.replies import PartialView
from structgen.client.extract.result import FieldReport, Result
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import subschemas
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.splitting import Span, trimmed
from structgen.client.files.contents import Page
from structgen.client.files.places import boxes_of
from structgen.client.files.reading import page_image
from structgen.client.http.protocol import Json
from structgen.client.http.steps import Flow, on_a_thread


def gaps(document: Document) -> dict[Span, Page | str]:
    """What a document's text lacks, under empty spans: each scan, and why each unread attachment is so."""
    if not isinstance(document, FileDocument):
        return {}
    scans: dict[Span, Page | str] = {page.span: page for page in document.contents.pages if page.is_scan}
    return scans | {(offset, offset): cause for offset, cause in document.contents.unread}


def chunks_and_gaps(document: Document, chunks_of: Callable[[Document], Flow[list[Span]]]) -> Flow[list[Span]]:
    """A document's chunks in order, with its gaps among them. No chunk reaches across a scan."""
    found = gaps(document)
    if not found:
        return (yield from chunks_of(document))
    cuts = sorted(span[0] for span, gap in found.items() if isinstance(gap, Page))
    spans = list(found)
    for low, high in zip([0, *cuts], [*cuts, len(document.text)], strict=True):
        start, end = trimmed(document.text, low, high)
        if start < end:
            chunks = yield from chunks_of(Document(document.text[start:end], document.images))
            spans += [(start + first, start + last) for first, last in chunks]
    return sorted(spans)


def read_gap(
    asking: Asking, document: Document, gap: Page | str, correction: list[Json], view: PartialView | None
) -> Flow[Result]:
    """The record of a scan, from its image. Raises for any other gap, and where the model takes no images."""
    assert isinstance(document, FileDocument)
    if isinstance(gap, str):
        raise InputError(gap)
    if (yield from asking.api.model_info()).get("has_image_understanding") is False:
        raise InputError(
            f"{gap.title} is a scan or a picture, and this model takes no images; use one that does, or run OCR first"
        )
    try:
        image = yield from on_a_thread(lambda: page_image(document.file, gap))
    except InputError as error:
        raise type(error)(f"{gap.title} cannot be drawn: {error}") from None
    page = Document(images=[ImageData(base64.b64encode(image).decode())])
    result = yield from replace(asking, spelling=_unquoted(asking.spelling)).read(page, (0, 0), (), correction, view)
    for report in result.fields:
        if result.text[slice(*report["span"])] not in ("", "null", "[]", "{}", '""'):
            _note(report, gap)
    return result


def located(result: Result, document: Document) -> Result:
    """A result in which each value that has a place on a PDF's page says where."""
    if not isinstance(document, FileDocument):
        return result
    reports = [report.copy() for report in result.fields]
    for report in reports:
        if found := list(boxes_of(document.contents, *report.get("source_span", (0, 0)))):
            _note(report, first := found[0][0])
            report["boxes"] = [box for page, box in found if page.attachment == first.attachment]
    return replace(result, fields=reports)


def _note(report: FieldReport, page: Page) -> None:
    report["page"] = page.number
    if page.attachment:
        report["attachment"] = page.attachment


def _unquoted(spelling: Spelling) -> Spelling:
    """A scan has no text to hold a verbatim string to, which would leave it only null."""
    if not spelling.schema.is_verbatim:
        return spelling
    loose = json.loads(spelling.schema.text)
    for node in subschemas(loose):
        node.pop("x-verbatim", None)
    twin = copy(spelling)
    twin.schema = Schema(loose)
    return twin
