"""JSON that a request holds as text, where it has escaped the count of the body's values."""

import json
from collections.abc import Iterable
from typing import Any

from structgen.engine.errors import RequestError
from structgen.server.bodies.outline import SLICE_BYTES, outline
from structgen.server.bodies.slices import SlicedJson
from structgen.server.config import MAX_JSON_DEPTH, ServerConfig

MAX_VALUES = 400_000

_LIMITS = ServerConfig(max_json_depth=MAX_JSON_DEPTH, max_json_values=MAX_VALUES, max_json_numbers=MAX_VALUES)


def check_count(texts: Iterable[Any], param: str) -> None:
    """Refuse texts that together hold too many values. What is not text is passed over."""
    texts, count = [text for text in texts if isinstance(text, str)], 0
    for text in texts if sum(map(len, texts)) > MAX_VALUES else ():
        try:
            counted = outline(text.encode(), _LIMITS)
            count += counted.values + counted.numbers
        except RequestError:
            count += len(text)
        if count > MAX_VALUES:
            raise RequestError(f"holds JSON text with more than {MAX_VALUES} values", param)


def loads(text: str) -> Any:
    """`json.loads`, in slices if the text is long. Raises ValueError or RecursionError."""
    if len(text) <= SLICE_BYTES:
        return json.loads(text)
    raw = text.encode()
    return SlicedJson(raw, outline(raw, _LIMITS)).value(0, len(raw))
