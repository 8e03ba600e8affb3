"""The OpenAPI description. Routes read their own bodies, so each states here what it takes and gives."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from structgen.server.gate import OPEN_PATHS

_ERRORS = {
    "400": "The request is at fault. The message names the field and the cause.",
    "401": "The API key is missing or wrong.",
    "413": "The body is over the limit.",
    "503": "The server is starting, overloaded or stopping. Try again after Retry-After seconds.",
    "default": "Any other error.",
}
_EVENT = {
    "description": "One server-sent event. Its data is a reply or an error as JSON, or at last [DONE].",
    "type": "object",
    "properties": {"data": {"type": "string"}},
    "required": ["data"],
}


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: int | str
    code_name: str


class ErrorReply(TypedDict):
    error: Error


def documented(takes: Any = None, gives: Any = None, *, streams: bool = False, example: Any = None) -> dict[str, Any]:
    """A route's `openapi_extra`. `takes` and `gives` are types that pydantic can describe."""
    extra: dict[str, Any] = {"responses": {"200": {"content": _json_content(gives) if gives else {}}}}
    if streams:
        extra["responses"]["200"]["content"]["text/event-stream"] = {"schema": _EVENT}
    if takes is not None:
        extra["requestBody"] = {"required": True, "content": _json_content(takes)}
    if example is not None:
        extra["requestBody"]["content"]["application/json"]["example"] = example
    return extra


def describe(app: FastAPI, *, needs_key: bool) -> dict[str, Any]:
    """The whole description, with the errors that any route may give."""
    document = get_openapi(title=app.title, version=app.version, description=app.description, routes=app.routes)
    components = document["components"] = {"schemas": {}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            responses = operation["responses"]
            responses.pop("422", None)
            for status, text in _ERRORS.items():
                responses.setdefault(status, {"description": text, "content": _json_content(ErrorReply)})
            for holder in (operation.get("requestBody", {}), *responses.values()):
                for content in holder.get("content", {}).values():
                    components["schemas"].update(content.get("schema", {}).pop("$defs", {}))
            if needs_key and path not in OPEN_PATHS:
                operation["security"] = [{"apiKey": []}]
    if needs_key:
        components["securitySchemes"] = {"apiKey": {"type": "http", "scheme": "bearer"}}
    return document


def _json_content(kind: Any) -> dict[str, Any]:
    return {"application/json": {"schema": TypeAdapter(kind).json_schema(ref_template="#/components/schemas/{model}")}}
