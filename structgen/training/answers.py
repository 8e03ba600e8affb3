"""The record that the model is to write, with the values in it that it must not learn."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

from structgen.client import exact_json
from structgen.client.extract.splitting import Span
from structgen.client.pointers import child

_SEPARATOR_BYTES = 2  # The choice of a value begins at the ", " or ": " before it.


@dataclass(frozen=True)
class Untaught:
    """A value that is written, so that the rest of its record can follow, and is left out of the loss."""

    value: Any


GAP = Untaught(...)  # A member or item that is not written. Going on without it is not taught either.


def plain(answer: Any) -> Any:
    """An answer as JSON data."""
    if isinstance(answer, dict):
        return {key: plain(value) for key, value in answer.items() if value is not GAP}
    if isinstance(answer, list):
        return [plain(item) for item in answer if item is not GAP]
    return answer.value if isinstance(answer, Untaught) else answer


def written(answer: Any) -> tuple[bytes, list[Span]]:
    """An answer's JSON, and the bytes of it that are not taught."""
    text, untaught = bytearray(), list[Span]()
    _write(answer, text, untaught)
    return bytes(text), untaught


def _write(answer: Any, text: bytearray, untaught: list[Span]) -> None:
    start = len(text)
    if not isinstance(answer, dict | list):
        text += exact_json.dumps(plain(answer)).encode(errors="backslashreplace")
        if isinstance(answer, Untaught):  # A number is decided only by what follows it.
            untaught.append((start - _SEPARATOR_BYTES, len(text) + text[-1:].isdigit()))
        return
    is_object = isinstance(answer, dict)
    text += b"{" if is_object else b"["
    for key, value in answer.items() if isinstance(answer, dict) else enumerate(answer):
        if value is GAP:
            untaught.append((len(text) - 1, len(text) + 1))
            continue
        text += b", " * (len(text) > start + 1)
        if is_object:
            _write(key, text, untaught)
            text += b": "
        _write(value, text, untaught)
    text += b"}" if is_object else b"]"


def mended(answer: Any, allowed: Any, pointer: str = "") -> tuple[Any, str | None]:
    """An answer that follows a valid record where the two first differ, and the pointer of the value given up.

    `allowed` begins as the answer does, up to where the grammar refused that. Only a new spelling gives nothing up.
    """
    if isinstance(answer, dict) and isinstance(allowed, dict):
        return _mended_object(answer, allowed, pointer)
    if isinstance(answer, list) and isinstance(allowed, list):
        return _mended_list(answer, allowed, pointer)
    if exact_json.identity(answer) == exact_json.identity(allowed):
        return allowed, None
    return Untaught(allowed), pointer


def _mended_object(answer: dict[str, Any], allowed: dict[str, Any], pointer: str) -> tuple[Any, str | None]:
    for key, other in zip_longest(plain(answer), allowed):
        if other is None or (key != other and other in answer):
            return answer | {key: GAP}, child(pointer, key)
        if key != other:
            before = dict(islice(answer.items(), None if key is None else list(answer).index(key)))
            return before | {other: Untaught(allowed[other])} | answer, child(pointer, other)
        if not _is_spelt_alike(answer[key], allowed[key]):
            value, where = mended(answer[key], allowed[key], child(pointer, key))
            return answer | {key: value}, where
    return answer, None


def _mended_list(answer: list[Any], allowed: list[Any], pointer: str) -> tuple[Any, str | None]:
    indexes = [index for index, item in enumerate(answer) if item is not GAP]
    for index, other in zip_longest(indexes, allowed, fillvalue=GAP):
        if not isinstance(index, int):
            return [*answer, Untaught(other)], pointer
        if other is GAP or not _is_spelt_alike(answer[index], other):
            place, later = child(pointer, index), answer[index + 1 :]
            item, where = (GAP, place) if other is GAP else mended(answer[index], other, place)
            # A stand-in must not take the place of a right item in a list that allows no repeats.
            is_taken = isinstance(item, Untaught) and item.value in later
            return [*answer[:index], GAP if is_taken else item, *later], where
    return answer, None


def _is_spelt_alike(answer: Any, allowed: Any) -> bool:
    return exact_json.dumps(plain(answer)) == exact_json.dumps(allowed)
