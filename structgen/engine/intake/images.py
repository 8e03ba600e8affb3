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

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow hands some others to outside programs.
_FETCH_TIMEOUT_S = 10.0
_MAX_PATH_CHARS = 4096


def read_image(source: str, config: EngineConfig) -> Image:
    """Decode base64, a data URL, an allowed file or an allowed URL. Raises ValueError with the cause."""
    data = _read_bytes(source.strip(), config)
    if len(data) > config.max_image_bytes:
        raise ValueError(f"the image is larger than --max-image-bytes ({config.max_image_bytes})")
    return _decode(data, config.max_image_pixels)


def _read_bytes(source: str, config: EngineConfig) -> bytes:
    scheme = source[:8].partition(":")[0].lower()
    if scheme in ("http", "https"):
        return _fetch(source, config)
    if scheme == "file":
        return _read_file(unquote(source[len("file:") :].removeprefix("//")), config)
    try:
        return base64.b64decode("".join(source.split(",", scheme == "data")[-1].split()), validate=True)
    except (binascii.Error, ValueError):
        if scheme == "data" or len(source) > _MAX_PATH_CHARS:
            raise ValueError("is not valid base64") from None
    return _read_file(source, config)


def _read_file(name: str, config: EngineConfig) -> bytes:
    if config.allowed_media_dir is None:
        raise ValueError("is not base64, and files are not opened unless the server has --allowed-media-dir")
    folder = Path(config.allowed_media_dir).resolve()
    try:
        path = (folder / name).resolve()
        if path.is_relative_to(folder) and path.is_file():
            with path.open("rb") as file:
                return file.read(config.max_image_bytes + 1)
    except (OSError, RuntimeError, ValueError):
        pass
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
        raise ValueError(f"could not be fetched: {error}") from None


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
        raise ValueError(f"the image is damaged: {error}") from None
    raise too_large
