"""Reading a request's JSON within the limits."""

import codecs
import re
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.wire.validation import first_surrogate, quote
from structgen.server.bodies.outline import SLICE_BYTES, Outline, Raw, outline
from structgen.server.bodies.slices import DECODER, SlicedJson
from structgen.server.config import ServerConfig

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


def is_small(raw: Raw) -> bool:
    """Whether reading it takes a few milliseconds at most."""
    return len(raw) <= SLICE_BYTES


def parse_body(
    raw: Raw, config: ServerConfig, counted: Outline | None = None, pieces: list[Any] | None = None
) -> dict[str, Any]:
    """A JSON object, whatever the Content-Type says. Integers keep every digit, since a schema may need them."""
    if counted is None and _may_pass_a_limit(raw, config):
        counted = outline(raw, config)
    try:
        if counted is None or is_small(raw):
            body = DECODER.decode(raw.decode("utf-8-sig"))
        else:
            body = SlicedJson(raw, counted, pieces).value(3 * raw.startswith(codecs.BOM_UTF8), len(raw))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError(f"the request body must be a JSON object, got {quote(body)}")
    if any(_SURROGATE_ESCAPE.search(raw, at, at + SLICE_BYTES + 3) for at in range(0, len(raw), SLICE_BYTES)):
        _refuse_lone_surrogates(body)
    return body


def _may_pass_a_limit(raw: Raw, config: ServerConfig) -> bool:
    if len(raw) > min(SLICE_BYTES, config.max_json_values, config.max_json_numbers):
        return True
    return raw.count(b"{") + raw.count(b"[") > config.max_json_depth


def _refuse_lone_surrogates(body: dict[str, Any]) -> None:
    """Such a string could be neither tokenized nor sent back."""
    for name, field in body.items():
        pending = [name, field]
        while pending:
            value = pending.pop()
            if isinstance(value, str) and first_surrogate(value) is not None:
                raise RequestError("holds a lone surrogate, which is not Unicode text", name[:80])
            if isinstance(value, dict | list):
                members = (*value, *value.values()) if isinstance(value, dict) else value
                pending += (member for member in members if type(member) in (str, dict, list))
