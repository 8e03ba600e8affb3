"""The nodes of an expression that match bytes themselves."""

from collections.abc import Callable
from typing import Any, Protocol

from structgen_grammars.jsontext.strings import open_utf8
from structgen_grammars.matching.budget.characters import finishes, some_of
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.regex import charsets
from structgen_grammars.regex.expressions import NOTHING, Regex
from structgen_grammars.regex.tree import Chars, Node, Repeat, Text
from structgen_grammars.syntax.nodes import FreeText, Json, Language, Token
from structgen_grammars.syntax.tokens import listed_tokens
from structgen_grammars.vocabulary import Vocabulary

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


def make_leaf(node: Node, closer_of: Callable[[Json], LeafCloser], vocabulary: Vocabulary) -> LeafCloser | None:
    """None for a node that is made of others."""
    match node:
        case Text(value):
            return _TextLeaf(value.encode())
        case Chars():
            return _CharLeaf(node)
        case FreeText(excludes):
            return _FreeLeaf(tuple(text.encode() for text in excludes))
        case Language(regex):
            return _LanguageLeaf(regex)
        case Token():
            return _TokenLeaf(node, vocabulary)
        case Repeat(Token(negated=True) as token, least=0):  # Text can hide an ordinary token, but not a marker.
            barred = set(listed_tokens(token, vocabulary))
            return _FreeLeaf(tuple(name.encode() for name, marker in vocabulary.markers.items() if marker in barred))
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


class _LanguageLeaf:
    def __init__(self, regex: Regex) -> None:
        self.start = regex, b""  # What may follow the whole characters so far, and the bytes of one that is begun

    def read(self, state: tuple[Regex, bytes], more: bytes, work: Work) -> tuple[Regex, bytes] | None:
        regex, begun = state[0], state[1] + more
        if open_utf8(begun) == begun:
            return regex, begun
        char = begun.decode(errors="ignore")
        rest = work.automata.after(regex, ord(char)) if len(char) == 1 else NOTHING
        return None if rest is NOTHING else (rest, b"")

    def is_whole(self, state: tuple[Regex, bytes], work: Work) -> bool:
        return state[0].nullable and not state[1]

    def endings(self, state: tuple[Regex, bytes], variety: int, work: Work) -> list[bytes]:
        regex, begun = state
        ways = [(b"", regex)]
        if begun:
            ways = [(end, rest) for chars, rest in work.automata.moves(regex) for _, end in finishes(begun, chars)]
        texts = ((end, work.automata.shortest_example(rest)) for end, rest in ways)
        return [end + text.encode() for end, text in texts if text is not None]


class _TokenLeaf:
    start = b""  # The bytes so far. Any token but a few is taken to be any text, of which one byte is kept.

    def __init__(self, node: Token, vocabulary: Vocabulary) -> None:
        listed = list(map(vocabulary.token_bytes, listed_tokens(node, vocabulary)))
        self._is_negated = node.negated
        self._texts = [text for text in (b".", b" ", b"a", b"0") if text not in listed] if node.negated else listed

    def read(self, state: bytes, more: bytes, work: Work) -> bytes | None:
        if self._is_negated:
            return b"."
        return state + more if any(text.startswith(state + more) for text in self._texts) else None

    def is_whole(self, state: bytes, work: Work) -> bool:
        return bool(state) if self._is_negated else state in self._texts

    def endings(self, state: bytes, variety: int, work: Work) -> list[bytes]:
        return [text[len(state) :] for text in self._texts if text.startswith(state)] or [b""]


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
