"""Serving the page's files. They are the same for everyone, so they need no key."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

_FOLDER = files(__package__).joinpath("page")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

FILES = {"/" if file.name == "index.html" else f"/playground/{file.name}": file for file in _FOLDER.iterdir()}


async def page_file(request: Request) -> Response:
    file = FILES[request.scope["route"].path]
    return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.name.rpartition(".")[2]])


router = APIRouter()
for _path in FILES:
    router.add_api_route(_path, page_file, include_in_schema=False)
