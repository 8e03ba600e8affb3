"""What a schema's values begin and end with."""

from structgen_grammars.backends.llguidance.doubt import Outline
from structgen_grammars.backends.parses.leaves import byte_set
from structgen_grammars.backends.parses.values import Edges
from structgen_grammars.matching.matcher import Matcher
from structgen_grammars.syntax.nodes import Json

_DIGITS = b"0123456789"
_NUMBER = byte_set(b"-" + _DIGITS)
_LAST_BY_FIRST = {b"{": b"}", b"[": b"]", b'"': b'"', b"tf": b"e", b"n": b"l", b"-" + _DIGITS: _DIGITS}


def edges_of(node: Json, over_bytes: Matcher | None = None) -> Edges:
    """Those of any value in the node's style or, given a new matcher of the value's bytes, of its own."""
    first = byte_set(b"".join(_LAST_BY_FIRST))
    if over_bytes:
        first = byte_set(code for code in range(256) if first >> code & 1 and over_bytes.fork().accept(code))
    last = b"".join(ends for starts, ends in _LAST_BY_FIRST.items() if byte_set(starts) & first)
    return Edges(first, byte_set(last), may_be_empty=False)


def outline_of(node: Json, edges: Edges) -> Outline:
    """Only a number can go on once it is whole."""
    return Outline(edges.first, edges.may_be_empty, (byte_set(_DIGITS + b".eE"),) * bool(edges.first & _NUMBER))
