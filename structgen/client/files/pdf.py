"""A PDF's text, with the place of each character, and its pages as images. PDFium reads it."""

from __future__ import annotations

import math
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium

from structgen.client.errors import InputError
from structgen.client.files.contents import BOX_UNITS, Contents, File, Page, joined
from structgen.client.files.layout import Word, in_reading_order

_STAMP_CHARACTERS = 150  # A scanner or a court may print this much on a scan.
_SCAN_SHARE = 0.5  # Of a page, that images cover.
_GARBLED_SHARE = 0.1  # A font that does not say which letters it draws gives control codes for its spaces.
_LINE_END_HYPHEN = "\x02"  # PDFium's mark for one. It puts no line break after it.
_ANGLE_STEP = 15  # Degrees. A scan's recognised text is a little askew.
_PAGES_AN_OPENING = 50  # PDFium keeps what it has parsed until the file is closed.
_NO_BOX = [0, 0, 0, 0]

_Rectangle = tuple[float, float, float, float]  # Left, bottom, right and top, in the PDF's own space.


def convert(file: File) -> Contents:
    return joined(_pages(file), file.limits)


def draw(file: File, number: int, pixels: int) -> Any:
    """A page as a Pillow image of about this many pixels."""
    with _opened(file) as document, closing(_page(document, number)) as page:
        return _image(page, pixels)


def _pages(file: File) -> Iterator[Contents]:
    first = count = 1
    while first <= count:
        with _opened(file) as document:
            count = len(document)
            for number in range(first, min(first + _PAGES_AN_OPENING, count + 1)):
                with closing(_page(document, number)) as page:
                    yield _contents(page, number)
        first += _PAGES_AN_OPENING


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    try:
        document = pypdfium2.PdfDocument(file.source)
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pdfium.FPDF_ERR_PASSWORD, pdfium.FPDF_ERR_SECURITY):
            raise InputError("the PDF is encrypted; save a copy without its password") from None
        raise InputError("it is damaged or cut off, or not a PDF") from None
    with closing(document):
        if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
            raise InputError("it is an XFA form, whose pages only Adobe's programs show; print it to a new PDF")
        document.init_forms()
        yield document


def _page(document: Any, number: int) -> Any:
    """A page on which form fields and stamps have become ordinary content."""
    try:
        page = document[number - 1]
        if pdfium.FPDFPage_GetAnnotCount(page) < 1:
            return page
        with closing(page):
            bounds = page.get_bbox()  # Flattening misses boxes that the page inherits.
            page.set_mediabox(*bounds)
            page.set_cropbox(*bounds)
            pdfium.FPDFPage_Flatten(page, pdfium.FLAT_NORMALDISPLAY)
        return document[number - 1]
    except pypdfium2.PdfiumError:
        raise InputError(f"page {number} of the PDF is damaged") from None


def _contents(page: Any, number: int) -> Contents:
    image_share = _image_share(page)
    by_angle, is_recognised = _words(page, keeps_invisible=image_share > 0)
    pieces: list[str] = []
    boxes = array("H")
    for words in sorted(by_angle.values(), key=len, reverse=True):
        for space, word in in_reading_order(words):
            space = space if pieces else ""
            pieces += [space, word.text]
            boxes.extend(_NO_BOX * len(space) + word.boxes)
    text = "".join(pieces)
    if not text:
        is_scan = _image(page, 250_000).convert("L").getextrema()[0] < 200  # Letters may be drawn as shapes.
    else:
        is_stamp = image_share > _SCAN_SHARE and len(text) < _STAMP_CHARACTERS and not is_recognised
        is_scan = is_stamp or _is_garbled(text)
    if is_scan:
        return Contents(pages=(Page(number),))
    return Contents(text, (Page(number, (0, len(text)), boxes.tobytes()),))


def _words(page: Any, *, keeps_invisible: bool) -> tuple[dict[int, list[Word]], bool]:
    """A page's words by the angle of their lines, and whether some are invisible, as OCR lays them over a scan."""
    has_invisible = False
    found: dict[int, list[Word]] = defaultdict(list)
    view, matrix = _View(page), pdfium.FS_MATRIX()
    with closing(page.get_textpage()) as text_page:
        for index, letters, rectangles in _spelt(text_page.raw, view.bounds):
            mode = pdfium.FPDFTextObj_GetTextRenderMode(pdfium.FPDFText_GetTextObject(text_page.raw, index))
            has_invisible |= (is_invisible := mode == pdfium.FPDF_TEXTRENDERMODE_INVISIBLE)
            if keeps_invisible or not is_invisible:
                pdfium.FPDFText_GetMatrix(text_page.raw, index, matrix)
                angle = _ANGLE_STEP * round(math.degrees(math.atan2(matrix.b, matrix.a)) / _ANGLE_STEP) % 360
                found[angle].append(Word(*_upright(rectangles, angle), "".join(letters), view.boxes(rectangles)))
    return found, has_invisible


def _spelt(text_page: Any, bounds: _Rectangle) -> Iterator[tuple[int, list[str], list[_Rectangle]]]:
    """Each word inside the bounds: the index of a character of it, its characters and their rectangles."""
    left, bottom, right, top = bounds
    box, count = pdfium.FS_RECTF(), pdfium.FPDFText_CountChars(text_page)
    letters: list[str] = []
    rectangles: list[_Rectangle] = []
    last = 0
    for index, letter in _letters(text_page, count):
        is_space = letter.isspace()
        if not is_space and pdfium.FPDFText_GetLooseCharBox(text_page, index, box):
            rectangle = box.left, box.bottom, box.right, box.top
            if rectangle[2] >= left and rectangle[0] <= right and rectangle[3] >= bottom and rectangle[1] <= top:
                letters.append("-" if letter in (_LINE_END_HYPHEN, "\xad") else letter)
                rectangles.append(rectangle)
                last = index
        if letters and (is_space or letter == _LINE_END_HYPHEN):
            yield last, letters, rectangles
            letters, rectangles = [], []
    if letters:
        yield last, letters, rectangles


def _letters(text_page: Any, count: int) -> Iterator[tuple[int, str]]:
    """Each character with its index. PDFium gives one beyond U+FFFF in two halves."""
    high = 0
    for index in range(count):
        code = pdfium.FPDFText_GetUnicode(text_page, index)
        if 0xD800 <= code < 0xDC00:
            high = code
        elif 0xDC00 <= code < 0xE000:
            yield index, chr(0x10000 + ((high & 0x3FF) << 10) + (code & 0x3FF)) if high else "\ufffd"
            high = 0
        else:
            yield index, chr(code) if 0 < code < 0x110000 else "\ufffd"


def _upright(rectangles: list[_Rectangle], angle: int) -> _Rectangle:
    """The left, top, right and bottom of a word, once the page is turned so that the word is level."""
    lefts, bottoms, rights, tops = zip(*rectangles, strict=True)
    if not angle:
        return min(lefts), -max(tops), max(rights), -min(bottoms)
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    corners = [(x, y) for left, bottom, right, top in rectangles for x in (left, right) for y in (bottom, top)]
    xs, ys = [x * cos + y * sin for x, y in corners], [x * sin - y * cos for x, y in corners]
    return min(xs), min(ys), max(xs), max(ys)


class _View:
    """A page as a viewer shows it: cropped, then turned."""

    def __init__(self, page: Any) -> None:
        self.bounds: _Rectangle = page.get_bbox()
        self._turns = page.get_rotation() // 90

    def boxes(self, rectangles: list[_Rectangle]) -> list[int]:
        """Rectangles as `Page.boxes` has them."""
        left, bottom, right, top = self.bounds
        across, down = BOX_UNITS / (right - left), BOX_UNITS / (top - bottom)
        edges: list[float] = []
        for x0, y0, x1, y1 in rectangles:
            box = (x0 - left) * across, (top - y1) * down, (x1 - left) * across, (top - y0) * down
            for _ in range(self._turns):
                box = BOX_UNITS - box[3], box[0], BOX_UNITS - box[1], box[2]
            edges += box
        return [int(edge) if 0 <= edge <= BOX_UNITS else BOX_UNITS * (edge > 0) for edge in edges]


def _image_share(page: Any) -> float:
    """How much of a page its images cover. Some scanners cut a page into strips."""
    area = 0.0
    for image in page.get_objects(filter=[pdfium.FPDF_PAGEOBJ_IMAGE]):
        size, holder = 1.0, image  # An image is a unit square under its own matrix and those of the forms around it.
        while holder is not None:
            matrix = holder.get_matrix()
            size, holder = size * abs(matrix.a * matrix.d - matrix.b * matrix.c), holder.container
        area += size
    return area / math.prod(page.get_size())


def _is_garbled(text: str) -> bool:
    marks = "".join(text.split())
    odd = sum(mark == "\ufffd" or unicodedata.category(mark) in ("Cc", "Co") for mark in marks)
    return odd > _GARBLED_SHARE * len(marks)


def _image(page: Any, pixels: int) -> Any:
    return page.render(scale=math.sqrt(pixels / math.prod(page.get_size()))).to_pil()
