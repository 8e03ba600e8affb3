"""Reading order, boxes and scans."""

import io
import json
import re
from collections import Counter

import pypdfium2
import pytest
from PIL import Image, ImageChops

from structgen import InputError
from structgen.client.files.contents import File
from structgen.client.files.places import boxes_of
from structgen.client.files.reading import file_at, page_image, read, read_bytes
from tests.client.files.making import column, mail, pdf, picture, scan


def text_of(*pages):
    return read_bytes(pdf(*pages), "a.pdf").text


def drawn(file, page):
    return Image.open(io.BytesIO(page_image(file, page)))


def test_rows_stay_together_in_whatever_order_they_were_drawn():
    def page(canvas):
        canvas.drawString(300, 40, "Footer")
        column(canvas, 400, 700, ["Price", "1.50", "3.00"])
        column(canvas, 50, 700, ["Item", "Blue pens", "Ink"])
        column(canvas, 250, 700, ["Qty", "3", "2"])
        canvas.drawString(50, 750, "Title")

    assert text_of(page) == "Title\n\nItem\tQty\tPrice\nBlue pens\t3\t1.50\nInk\t2\t3.00\n\nFooter"


def test_prose_is_read_column_by_column():
    left, right = ([f"Line {n} of the {side} column runs on to here" for n in range(5)] for side in ("left", "right"))
    text = text_of(lambda canvas: (column(canvas, 50, 700, left), column(canvas, 320, 700, right)))
    assert text.splitlines() == [*left, "", *right]


def test_only_what_shows_is_read():
    def page(canvas):
        canvas.saveState()
        canvas.rotate(45)
        canvas.drawString(500, 400, "DRAFT")
        canvas.restoreState()
        column(canvas, 50, 700, ["A well-", "known name:"])
        canvas.acroForm.textfield(name="name", value="Example Ltd", x=200, y=677, height=22)
        canvas.drawString(700, 100, "Off the page")
        canvas.drawString(50, 100, "Invisible", mode=3)

    assert text_of(page) == "A well-\nknown name:\tExample Ltd\n\nDRAFT"


@pytest.mark.parametrize(("rotation", "angle"), [(0, 0), (90, 0), (180, 0), (270, 0), (90, 90), (0, 270)])
def test_a_box_is_where_its_words_are_drawn_on_a_turned_and_cropped_page(rotation, angle):
    def page(canvas):
        canvas.linkURL("about:blank", (0, 0, 1, 1))  # A page with annotations is flattened first.
        canvas.translate(250, 450)
        canvas.rotate(angle)
        text = canvas.beginText(0, 0)
        for piece, colour in (("Sold to ", "black"), ("Bright Pty", "red"), (" today", "black")):
            text.setFillColor(colour)
            text.textOut(piece)
        canvas.drawText(text)
        canvas.drawString(0, -15, "and paid")

    with pypdfium2.PdfDocument(pdf(page)) as document:
        document[0].set_cropbox(100, 200, 500, 700)
        document[0].set_rotation(rotation)
        document.save(buffer := io.BytesIO())
    contents = read(file := File("a.pdf", buffer.getvalue()))
    assert contents.text == "Sold to Bright Pty today\nand paid"
    ((on, box),) = boxes_of(contents, 8, 18)
    red, green, _ = drawn(file, on).split()
    ink = ImageChops.subtract(red, green).point(lambda level: level > 100).getbbox()
    shares = [edge / size for edge, size in zip(ink, red.size * 2, strict=True)]
    assert [box[side] for side in ("left", "top", "right", "bottom")] == pytest.approx(shares, abs=0.008)


def test_a_span_has_a_box_for_each_line_on_each_page():
    contents = read_bytes(pdf(*["Filler"] * 50, "One two\nthree", "", "four five"), "a.pdf")
    start = contents.text.index("two")
    boxes = [box for _, box in boxes_of(contents, start, contents.text.index(" five"))]
    assert [box["page"] for box in boxes] == [51, 51, 53]
    assert boxes[0]["left"] > boxes[1]["left"] and boxes[0]["top"] < boxes[1]["top"]


def test_which_pages_are_scans():
    def over_a_scan(lines, mode=None):
        def page(canvas):
            canvas.drawInlineImage(scan(), 0, 0, 600, 800)
            for number, line in enumerate(lines):
                canvas.drawString(50, 700 - 15 * number, line, mode=mode)

        return page

    pages = {
        "Text": False,
        "": False,
        over_a_scan([]): True,
        over_a_scan(["Scanned with an app"]): True,
        over_a_scan(["What was recognised"], mode=3): False,
        over_a_scan(["A letter on a picture of the firm's paper"] * 5): False,
        (lambda canvas: canvas.rect(50, 50, 100, 100, fill=True)): True,
    }
    contents = read_bytes(pdf(*pages), "a.pdf")
    assert [page.is_scan for page in contents.pages] == list(pages.values())
    assert "What was recognised" in contents.text and "app" not in contents.text


def test_the_pages_of_an_attached_fax_are_drawn_in_proportion():
    fax = picture(scan(0).convert("1"), scan(255).convert("1"), dpi=(200, 100), compression="group4")
    file = File("a.eml", mail("Hello", ("fax.tif", fax)).as_bytes())
    images = [drawn(file, page) for page in read(file).pages]
    assert [(image.size, image.getpixel((5, 5))) for image in images] == [((30, 80), 0), ((30, 80), 255)]


def test_a_file_that_changed_is_not_drawn(tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf(scan()))
    (page,) = read(file := file_at(path)).pages
    path.write_bytes(pdf("Another"))
    with pytest.raises(InputError, match="has changed"):
        page_image(file, page)


def test_the_contracts_hold_the_words_of_their_rows_and_their_boxes_cover_them(data_dir):
    def words(text):
        return Counter(re.findall(r"\w+", text.casefold()))

    folder = data_dir / "jobs" / "contracts"
    rows = [words(json.loads(line)["text"]) for line in (folder / "dev.jsonl").read_bytes().splitlines()]
    paths = sorted((folder / "pdf").iterdir())
    assert len(paths) == 10
    for path in paths:
        contents = read(file_at(path))
        ours = words(contents.text)
        row = max(rows, key=lambda row: len(row.keys() & ours) / len(row.keys() | ours))
        assert (row & ours).total() >= 0.95 * row.total()
        with pypdfium2.PdfDocument(path) as document:
            for quote in list(re.finditer(r"[A-Z][a-z]+\s[A-Z][a-z]+", contents.text))[::10]:
                covered = "".join(under(document, box) for _, box in boxes_of(contents, *quote.span()))
                assert "".join(covered.split()) == "".join(quote[0].split())


def under(document, box):
    """The text that PDFium finds along the middle of a box."""
    page = document[box["page"] - 1]
    width, height = page.get_size()
    middle = height * (1 - (box["top"] + box["bottom"]) / 2)
    return page.get_textpage().get_text_bounded(box["left"] * width + 1, middle - 1, box["right"] * width - 1, middle)
