"""`POST /convert`: a file as the `text` and `images` of /extract, by the client's converters."""

import base64
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from structgen.client.errors import InputError
from structgen.client.files.contents import File, Page
from structgen.client.files.reading import page_image, read
from structgen.client.files.workers import MachineError
from structgen.engine.errors import RequestError, UnavailableError
from structgen.host.shortages import shortage_behind
from structgen.host.threads import run_in
from structgen.server.exchange import exchange_of
from structgen.server.openapi import documented
from structgen.server.responses import JsonReply

T = TypeVar("T")

MAX_SCANS = 8  # They all go into one prompt, since /extract never splits a document with images.

# Each waits on a process that converts. They are not those of /extract, which a slow file must not hold up.
_THREADS = ThreadPoolExecutor(2, "structgen-convert")
_BODY = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class ConvertReply(TypedDict):
    """`images` are `data:` URLs of scanned pages. `notices` say what was guessed or left out."""

    text: str
    images: list[str]
    notices: list[str]


class PendingFiles:
    """Counts the files that one server is converting, or that wait for their turn."""

    def __init__(self, most: int) -> None:
        self._most, self._count = most, 0

    @contextmanager
    def admitted(self) -> Iterator[None]:
        if not self._most:
            raise RequestError("this server converts no files (--max-pending-files 0)")
        if self._count >= self._most:
            raise UnavailableError(f"too many files wait to be converted (--max-pending-files {self._most})")
        self._count += 1
        try:
            yield
        finally:
            self._count -= 1


router = APIRouter(default_response_class=Response)


@router.post("/convert", openapi_extra={**documented(gives=ConvertReply), "requestBody": _BODY})
async def convert(request: Request, name: str) -> Response:
    """The text of a PDF, office file, web page or e-mail, and its scanned pages. The body is the file itself."""
    exchange = exchange_of(request)
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        raise RequestError("send the file itself as the body, not a form: curl --data-binary @FILE")
    takes_images = (await exchange.backend.model_info())["has_image_understanding"]
    with request.app.state.pending_files.admitted():
        try:
            return JsonReply(await _converted(File(name, await _on_thread(bytes, exchange.raw_body)), takes_images))
        except InputError as error:
            if isinstance(error, MachineError) or shortage_behind(error):
                raise UnavailableError(f"{name[:200]}: {error}") from None
            raise RequestError(_without_flags(f"{name[:200]}: {error}")) from None


async def _converted(file: File, takes_images: bool) -> ConvertReply:
    contents = await _on_thread(read, file)
    notices = [
        *map(_without_flags, contents.notices),
        *(_without_flags(f"Left out: {cause}") for _, cause in contents.unread),
    ]
    scans = [page for page in contents.pages if page.is_scan]
    if scans and not takes_images:
        if not contents.text.strip():
            raise InputError("it is a scan or a picture, and this server's model takes no images")
        notices.append(_left_out(scans, "this server's model takes no images"))
        scans = []
    if len(scans) > MAX_SCANS:
        notices.append(_left_out(scans[MAX_SCANS:], f"only {MAX_SCANS} go into one request"))
    images = [await _on_thread(_data_url, file, page) for page in scans[:MAX_SCANS]]
    return {"text": contents.text if contents.text.strip() else "", "images": images, "notices": notices}


def _without_flags(message: str) -> str:
    """The converters give advice for the command line."""
    return message.replace(" or name its encoding with --encoding", "")


def _left_out(scans: Sequence[Page], cause: str) -> str:
    others = f" and {len(scans) - 1} more" if len(scans) > 1 else ""
    return f"Left out: scanned {scans[0].title}{others}, since {cause}"


def _data_url(file: File, page: Page) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(page_image(file, page)).decode()}"


async def _on_thread(function: Callable[..., T], *arguments: Any) -> T:
    return await run_in(_THREADS, function, *arguments)
