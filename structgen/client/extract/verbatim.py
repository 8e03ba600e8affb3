"""The Pydantic type of a string that is copied from the document."""

from collections.abc import Callable
from typing import Annotated, Any


class _VerbatimMarker:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Callable[[Any], Any]) -> dict[str, Any]:
        return {**handler(core_schema), "x-verbatim": True}


Verbatim = Annotated[str, _VerbatimMarker()]
"""A `str` that can only be a piece of the document. Its field report says where, in `source_span`."""
