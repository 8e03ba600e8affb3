"""`/docs`: Swagger UI from the server's own files. These are the same for everyone, so they need no key."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

_ASSETS = {"/docs/swagger-ui-bundle.js": "text/javascript", "/docs/swagger-ui.css": "text/css"}
PATHS = frozenset({"/docs", "/openapi.json", *_ASSETS})


async def page() -> Response:
    return get_swagger_ui_html(
        title="structgen",
        openapi_url="openapi.json",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},  # Or the page would send our address to swagger.io.
    )


async def asset(request: Request) -> Response:
    path = request.scope["route"].path
    file = files("fastapi_offline") / "static" / path.removeprefix("/docs/")
    return Response(file.read_bytes(), media_type=_ASSETS[path])


router = APIRouter(include_in_schema=False)
router.add_api_route("/docs", page, methods=["GET", "HEAD"])
for _path in _ASSETS:
    router.add_api_route(_path, asset)
