"""Small files for the tests."""

import io
import zipfile
from email.message import EmailMessage
from pathlib import Path

from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

FIXTURES = Path(__file__).parent / "fixtures"  # Written with python-docx, python-pptx, openpyxl, odfpy and xlwt.
INBOX = Path(__file__).parents[3] / "examples" / "inbox"
WIDTH, HEIGHT = 600, 800


def pdf(*pages, **options):
    """A page is its text, a Pillow image that fills it, or a function that draws on the canvas."""
    buffer = io.BytesIO()
    canvas = Canvas(buffer, (WIDTH, HEIGHT), invariant=True, **options)
    for page in pages:
        if isinstance(page, str):
            column(canvas, 50, 750, page.splitlines())
        elif isinstance(page, Image.Image):
            canvas.drawImage(ImageReader(page), 0, 0, WIDTH, HEIGHT)
        else:
            page(canvas)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def column(canvas, x, y, lines):
    for number, line in enumerate(lines):
        canvas.drawString(x, y - 15 * number, line)


def scan(shade=100):
    return Image.new("L", (30, 40), shade)


def picture(*frames, format="TIFF", **options):
    buffer = io.BytesIO()
    frames[0].save(buffer, format, **({"save_all": True, "append_images": frames[1:]} if frames[1:] else {}), **options)
    return buffer.getvalue()


def mail(body="See the files.", *attachments):
    """An attachment is a name and bytes."""
    message = EmailMessage()
    message["Subject"] = "Invoice"
    message.set_content(body)
    for name, content in attachments:
        message.add_attachment(content, maintype="application", subtype="octet-stream", filename=name)
    return message


def rezipped(content, changes):
    """An office file with some parts changed, each by a function of its bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name, bytes)(old.read(name)))
    return buffer.getvalue()
