"""The nodes of an expression that match bytes themselves."""

from collections.abc import Callable
from typing import Any, Protocol

from structgen_grammars.jsontext.strings import open_utf8
from structgen_grammars.matching.budget.characters import finishes, some_of
from structgen_grammars.matching.budget.json_closer import JsonCloser
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.regex import charsets
from structgen_grammars.regex.tree import Chars, Node, Text
from structgen_grammars.syntax.nodes import FreeText, Json

_LONGEST_CHAR = 4


class LeafCloser(Protocol):
    """A closer for one node, which is fed a byte at a time. Its states are hashable and never None."""

    start: Any

    def read(self, state: Any, more: bytes, work: Work) -> Any:
        """The state after one more byte, or None if it does not fit."""

    def is_whole(self, state: Any, work: Work) -> bool:
        """Whether the leaf may end here."""

    def endings(self, state: Any, variety: int, work: Work) -> list[bytes]:
        """Short texts after which it may."""


def make_leaf(node: Node, closer_of: Callable[[Json], JsonCloser]) -> LeafCloser | None:
    """None for a node that is made of others."""
    match node:
        case Text(value):
            return _TextLeaf(value.encode())
        case Chars():
            return _CharLeaf(node)
        case FreeText(excludes):
            return _FreeLeaf(tuple(text.encode() for text in excludes))
        case Json():
            return closer_of(node)
    return None


class _TextLeaf:
    start = 0  # Bytes matched

    def __init__(self, text: bytes) -> None:
        self._text = text

    def read(self, state: int, more: bytes, work: Work) -> int | None:
        return state + 1 if self._text.startswith(more, state) else None

    def is_whole(self, state: int, work: Work) -> bool:
        return state == len(self._text)

    def endings(self, state: int, variety: int, work: Work) -> list[bytes]:
        return [self._text[state:]]


class _CharLeaf:
    start: bytes | bool = b""  # The bytes of the character so far, and True once it is whole

    def __init__(self, chars: Chars) -> None:
        self._ranges = chars.ranges
        self._example = some_of(chars.ranges, 1)[0].encode()

    def read(self, state: bytes | bool, more: bytes, work: Work) -> bytes | bool | None:
        if isinstance(state, bool):
            return None
        state += more
        if open_utf8(state) == state:
            return state
        char = state.decode(errors="ignore")
        return (len(char) == 1 and charsets.contains(self._ranges, ord(char))) or None

    def is_whole(self, state: bytes | bool, work: Work) -> bool:
        return state is True

    def endings(self, state: bytes | bool, variety: int, work: Work) -> list[bytes]:
        if isinstance(state, bool):
            return []
        return [rest for _, rest in finishes(state, self._ranges)][:variety] if state else [self._example]


class _FreeLeaf:
    start = b""  # The last bytes

    def __init__(self, excludes: tuple[bytes, ...]) -> None:
        self._excludes = excludes
        self._kept = max([_LONGEST_CHAR, *map(len, excludes)])

    def read(self, state: bytes, more: bytes, work: Work) -> bytes | None:
        state = (state + more)[-self._kept :]
        return None if state.endswith(self._excludes) else state

    def is_whole(self, state: bytes, work: Work) -> bool:
        return not open_utf8(state)

    def endings(self, state: bytes, variety: int, work: Work) -> list[bytes]:
        begun = open_utf8(state)
        return [rest for _, rest in finishes(begun, charsets.ANY)][:variety] if begun else [b""]
