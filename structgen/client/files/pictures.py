"""Image files, each of whose pages is a scan."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from structgen.client.errors import InputError
from structgen.client.files.contents import Contents, File, Page, joined

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs.


def convert(file: File) -> Contents:
    with _opened(file) as image:
        count = image.n_frames if image.format == "TIFF" else 1  # The frames of other formats are no pages.
    return joined((Contents(pages=(Page(number),)) for number in range(1, count + 1)), file.limits)


def draw(file: File, number: int, pixels: int) -> Any:
    """A page as a Pillow image, upright and on white, of at most this many pixels."""
    with _opened(file) as image:
        image.seek(number - 1)
        across, down = map(float, image.info.get("dpi", (1, 1)))
        page = ImageOps.exif_transpose(image)
    if page.mode.startswith("I;16"):
        page = page.convert("I").point(lambda level: level / 256)
    if page.has_transparency_data:
        page = Image.alpha_composite(Image.new("RGBA", page.size, "white"), page.convert("RGBA"))
    height = page.height * (across / down if across > down > 0 else 1)  # A fax has dots twice as tall as wide.
    scale = min(1, math.sqrt(pixels / (page.width * height)))
    page = page.convert("L" if page.mode in ("1", "L", "I") else "RGB")
    return page.resize((math.ceil(page.width * scale), math.ceil(height * scale)))


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    try:
        with file.open() as stream, Image.open(stream, formats=_FORMATS) as image:
            yield image
    except UnidentifiedImageError:
        raise InputError(f"it is damaged, or not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError as error:
        raise InputError(f"it is too large: {error}") from None
