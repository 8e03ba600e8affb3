"""`json.loads` in slices. One call over a large text would hold the GIL, and so the event loop, until it ends."""

import json
import re
from bisect import bisect_left, bisect_right
from typing import Any, NoReturn

import numpy as np

from structgen.server.bodies.outline import SLICE_BYTES, Outline, Raw

_BLANKS = b" \t\r\n"
# As much of a string as ends inside no escape, and not between the halves of a surrogate pair.
_WHOLE_ESCAPES = re.compile(
    rb"(?:[^\\]++|\\[^u]|\\u(?![dD][89abAB])....|\\u....(?:\\u[dD][c-fC-F]..|(?=.{6})))*+", re.S
)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class SlicedJson:
    """Cuts a large list or object between its members, and a large string between its characters.

    The members also stand in `pieces`, a slice in each. So whoever keeps those longest can free them in slices too.
    """

    def __init__(self, raw: Raw, outline: Outline, pieces: list[Any] | None = None) -> None:
        self._raw = raw
        self._outline = outline
        self._pieces = [] if pieces is None else pieces

    def value(self, start: int, end: int, depth: int = 0) -> Any:
        """The value between two offsets, inside `depth` lists and objects. Raises ValueError."""
        if end - start > SLICE_BYTES:
            start, end = self._trimmed(start, end)
        if end - start <= SLICE_BYTES:
            return self._load(start, end)
        edges = bytes((self._raw[start], self._raw[end - 1]))
        if edges == b'""':
            return self._string(start + 1, end - 1)
        if edges not in (b"[]", b"{}"):
            raise ValueError(f"the value that begins at byte {start} is not closed by byte {end}")
        whole: Any = [] if edges == b"[]" else {}
        add = whole.extend if edges == b"[]" else whole.update
        cuts, colons = self._separators(start, end - 1, depth + 1)
        first = 0
        while first < len(cuts) - 1:
            # Members cost more than characters, and the loop waits for a slice at each of its many system calls.
            last = max(first + 1, bisect_right(cuts, int(cuts[first]) + SLICE_BYTES // 4) - 1)
            low, high = self._trimmed(int(cuts[first]) + 1, int(cuts[last]))
            if low == high and len(cuts) > 2:
                raise ValueError(f"Expecting value: byte {low}")
            if high - low <= SLICE_BYTES:
                self._pieces.append(piece := self._load(low, high, edges))
                add(piece)
            elif edges == b"[]":
                whole.append(self.value(low, high, depth + 1))
            else:
                key, colon = self._key(low, high, colons)
                whole[key] = self.value(colon + 1, high, depth + 1)
            first = last
        return whole

    def _separators(self, opening: int, closing: int, depth: int) -> tuple[np.ndarray, np.ndarray]:
        """A container's own commas between its two brackets, and its own colons."""
        offsets = self._outline.separators
        within = slice(bisect_left(offsets, opening), bisect_left(offsets, closing))
        own = offsets[within][self._outline.depths[within] == depth]
        is_comma = np.frombuffer(self._raw, np.uint8)[own] == ord(",")
        return np.concatenate(([opening], own[is_comma], [closing])), own[~is_comma]

    def _key(self, start: int, end: int, colons: np.ndarray) -> tuple[str, int]:
        index = bisect_left(colons, start)
        if self._raw[start] != ord('"') or index == len(colons) or colons[index] >= end:
            raise ValueError(f"Expecting a key in double quotes and a colon: byte {start}")
        return self.value(start, int(colons[index])), int(colons[index])

    def _string(self, start: int, end: int) -> str:
        pieces = []
        while end - start > SLICE_BYTES:
            cut = start + SLICE_BYTES
            while self._raw[cut] & 0xC0 == 0x80 and cut > start + SLICE_BYTES - 3:  # Inside a character of UTF-8.
                cut -= 1
            cut = _WHOLE_ESCAPES.match(self._raw, start, cut).end()  # type: ignore[union-attr]
            pieces.append(self._load(start, cut, b'""'))
            start = cut
        return "".join([*pieces, self._load(start, end, b'""')])

    def _trimmed(self, start: int, end: int) -> tuple[int, int]:
        while start < end and self._raw[start] in _BLANKS:
            piece = self._raw[start : min(end, start + SLICE_BYTES)]
            start += len(piece) - len(piece.lstrip(_BLANKS))
        while start < end and self._raw[end - 1] in _BLANKS:
            piece = self._raw[max(start, end - SLICE_BYTES) : end]
            end -= len(piece) - len(piece.rstrip(_BLANKS))
        return start, end

    def _load(self, start: int, end: int, edges: bytes = b"") -> Any:
        origin = start - len(edges[:1])
        try:
            return DECODER.decode((edges[:1] + self._raw[start:end] + edges[1:]).decode())
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg}: byte {origin + len(error.doc[: error.pos].encode())}") from None
        except UnicodeDecodeError as error:
            raise ValueError(f"byte {origin + error.start} is not UTF-8") from None
