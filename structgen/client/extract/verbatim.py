"""The Pydantic types of strings that are copied from the document."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class _VerbatimMarker:
    value: bool | str

    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Callable[[Any], Any]) -> dict[str, Any]:
        return {**handler(core_schema), "x-verbatim": self.value}


Verbatim = Annotated[str, _VerbatimMarker(True)]
"""A `str` that can only be a piece of the document. Its field report says where, in `source_span`."""

Quote = Annotated[str, _VerbatimMarker("words")]
"""As `Verbatim`, but each run of whitespace in the document is one space, so the value can cross a line break."""
