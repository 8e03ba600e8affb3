"""Reading the images that a request names. Files and URLs are opened only where the operator allows them."""

import base64
import binascii
import io
import time
from pathlib import Path
from urllib.parse import unquote

import httpx
import PIL.Image
from PIL.Image import Image

from structgen.engine.config import EngineConfig
from structgen.engine.errors import UnavailableError
from structgen.host.shortages import shortage_behind

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs.
_FETCH_TIMEOUT_S = 10.0
_MAX_PATH_CHARS = 4096
_MAX_URL_CHARS = 65_536
_SLICE_CHARS = 1 << 18


def read_image(source: str, config: EngineConfig) -> Image:
    """Decode base64, a data URL, an allowed file or an allowed URL. Raises ValueError with the cause."""
    data = _read_bytes(source.strip(), config)
    if len(data) > config.max_image_bytes:
        raise ValueError(f"the image is larger than --max-image-bytes ({config.max_image_bytes})")
    return _decode(data, config.max_image_pixels)


def _read_bytes(source: str, config: EngineConfig) -> bytes:
    scheme = source[:8].partition(":")[0].lower()
    if scheme in ("http", "https", "file") and len(source) > _MAX_URL_CHARS:
        raise ValueError(f"is a URL of more than {_MAX_URL_CHARS} characters")
    if scheme in ("http", "https"):
        return _fetch(source, config)
    if scheme == "file":
        return _read_file(unquote(source[len("file:") :].removeprefix("//")), config)
    try:
        return _from_base64(source, source.find(",") + 1 if scheme == "data" else 0)
    except (binascii.Error, ValueError):
        if scheme == "data" or len(source) > _MAX_PATH_CHARS:
            raise ValueError("is not valid base64") from None
    return _read_file(source, config)


def _from_base64(text: str, start: int) -> bytes:
    """In slices, since decoding holds the GIL. White space is passed over."""
    pieces, rest = [], ""
    for at in range(start, len(text), _SLICE_CHARS):
        whole = len(rest) - len(rest) % 4 - 4  # Only the last group may be padded, so that one is held back.
        if whole > 0:
            if "=" in rest[:whole]:
                raise ValueError("padding in the middle")
            pieces.append(base64.b64decode(rest[:whole], validate=True))
            rest = rest[whole:]
        rest += "".join(text[at : at + _SLICE_CHARS].split())
    return b"".join([*pieces, base64.b64decode(rest, validate=True)])


def _read_file(name: str, config: EngineConfig) -> bytes:
    if config.allowed_media_dir is None:
        raise ValueError("is not base64, and files are not opened unless the server has --allowed-media-dir")
    folder = Path(config.allowed_media_dir).resolve()
    try:
        path = (folder / name).resolve()
        if path.is_relative_to(folder) and path.is_file():
            with path.open("rb") as file:
                return file.read(config.max_image_bytes + 1)
    except (OSError, RuntimeError, ValueError) as error:
        _check_shortage(error)
    # One message for every cause, so that it does not tell which files exist elsewhere.
    raise ValueError("is neither base64 nor a readable file inside --allowed-media-dir")


def _fetch(address: str, config: EngineConfig) -> bytes:
    """A redirect is not followed, since it could lead to any host."""
    try:
        url = httpx.URL(address)
        port = url.port or {"http": 80, "https": 443}[url.scheme]
        names = {f"{url.host}:{port}"} | ({url.host} if url.port is None else set())
        if names.isdisjoint(host.lower() for host in config.allowed_media_hosts):
            raise ValueError("is a URL whose host is not in --allowed-media-hosts; send the image as base64")
        deadline, data = time.monotonic() + _FETCH_TIMEOUT_S, bytearray()
        with httpx.stream("GET", url, headers={"Accept-Encoding": "identity"}, timeout=_FETCH_TIMEOUT_S) as response:
            if response.status_code != httpx.codes.OK:
                raise ValueError(f"could not be fetched: the host answered {response.status_code}")
            for chunk in response.iter_raw():
                data += chunk
                if time.monotonic() > deadline:
                    raise ValueError(f"could not be fetched within {_FETCH_TIMEOUT_S:g} s")
                if len(data) > config.max_image_bytes:
                    break
        return bytes(data)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        _check_shortage(error)
        raise ValueError(f"could not be fetched: {error}") from None


def _check_shortage(error: Exception) -> None:
    """One is not the fault of the image."""
    if shortage := shortage_behind(error):
        raise UnavailableError(shortage) from None


def _decode(data: bytes, max_pixels: int) -> Image:
    too_large = ValueError(f"the image has more pixels than --max-image-pixels ({max_pixels})")
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height <= max_pixels:
            image.load()
            return image
    except PIL.Image.DecompressionBombError:
        pass
    except PIL.UnidentifiedImageError:
        raise ValueError(f"is not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # Decoders fail in many ways on a damaged file.
        _check_shortage(error)
        raise ValueError(f"the image is damaged: {error}") from None
    raise too_large
