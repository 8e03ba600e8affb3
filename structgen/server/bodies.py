"""Reading a request's JSON within the limits."""

import json
import re
from typing import Any, NoReturn

from structgen.engine.errors import RequestError
from structgen.engine.wire.validation import quote

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


def parse_body(raw: bytes, max_depth: int) -> dict[str, Any]:
    """A JSON object, whatever the Content-Type says. Integers keep every digit, since a schema may need them."""
    too_deep = RequestError(f"the request body is nested deeper than --max-json-depth ({max_depth})")
    try:
        body = json.loads(raw.decode("utf-8-sig"), parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"the request body must be a JSON object, got {quote(body)}")
    if raw.count(b"{") + raw.count(b"[") > max_depth and _is_deeper(body, max_depth):
        raise too_deep
    if _SURROGATE_ESCAPE.search(raw):
        _refuse_lone_surrogates(body)
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _is_deeper(body: dict[str, Any], max_depth: int) -> bool:
    level: list[Any] = [body]
    for _ in range(max_depth):
        members = (member for node in level for member in (node.values() if type(node) is dict else node))
        level = [member for member in members if type(member) in (dict, list)]
        if not level:
            return False
    return True


def _refuse_lone_surrogates(body: dict[str, Any]) -> None:
    """Such a string could be neither tokenized nor sent back."""
    for name, value in body.items():
        try:
            json.dumps([name, value], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise RequestError("holds a lone surrogate, which is not Unicode text", name[:80]) from None
