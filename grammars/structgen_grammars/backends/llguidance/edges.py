"""What a schema's values begin and end with."""

from structgen_grammars.backends.llguidance.doubt import Outline
from structgen_grammars.backends.parses.leaves import byte_set
from structgen_grammars.backends.parses.values import Edges
from structgen_grammars.matching.matcher import Matcher
from structgen_grammars.schema.styles.table import BLANKS, STYLES
from structgen_grammars.syntax.nodes import Json

_DIGITS = b"0123456789"
_LAST_BY_FIRST = {b"{": b"}", b"[": b"]", b'"': b'"', b"tf": b"e", b"n": b"l", b"-" + _DIGITS: _DIGITS}


def edges_of(node: Json, over_bytes: Matcher | None = None) -> Edges:
    """Those of any value in the node's style or, given a new matcher of the value's bytes, of its own."""
    style, last_by_first = STYLES.get(node.style), _LAST_BY_FIRST
    if style and style.is_markup:
        last_by_first = {(BLANKS + style.lead[0]).encode(): style.closing.encode()[-1:]}
    elif style:
        last_by_first = last_by_first | {style.closing.encode()[:1]: style.closing.encode()[-1:]}
    codes = [code for code in b"".join(last_by_first) if not over_bytes or over_bytes.fork().accept(code)]
    last = b"".join(ends for starts, ends in last_by_first.items() if any(code in starts for code in codes))
    may_be_empty = over_bytes.is_complete() if over_bytes else bool(style and style.is_markup)
    return Edges(byte_set(codes), byte_set(last), may_be_empty)


def outline_of(node: Json, edges: Edges) -> Outline:
    """Once it is whole, markup can go on with another element, and a number with more of itself."""
    style = STYLES.get(node.style)
    if style and style.is_markup:
        lead = tuple(1 << code for code in style.lead.encode())
        lead += (~byte_set(b"/"),) * style.closes_by_name  # No key begins as a closing goes on.
        return Outline(edges.first, edges.may_be_empty, lead, byte_set(BLANKS.encode()))
    return Outline(edges.first, more=(byte_set(_DIGITS + b".eE"),) * bool(edges.first & byte_set(b"-" + _DIGITS)))
