"""The terminals that a Lark grammar may import, and the operations on terminals that no node stands for."""

import re

from structgen_grammars.regex import lookaround
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.regex.tree import Anchor, Look, Node, Sequence, chars, repeat

_MAX_DEPTH = 200
_ANY_CHAR = chars([], negated=True)
_LITERAL = re.compile(r"\\[pPuxN]\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
_LAZY_SIGN = re.compile(r"[*+?}]\?")

_DECIMAL = r"(\d+\.\d*|\.\d+)"
_FLOAT = rf"(\d+[eE][+-]?\d+|{_DECIMAL}([eE][+-]?\d+)?)"
COMMON = {
    "DIGIT": r"\d",
    "HEXDIGIT": r"[0-9a-fA-F]",
    "INT": r"\d+",
    "SIGNED_INT": r"[+-]?\d+",
    "DECIMAL": _DECIMAL,
    "_EXP": r"[eE][+-]?\d+",
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": rf"[+-]?{_FLOAT}",
    "NUMBER": rf"{_FLOAT}|\d+",
    "SIGNED_NUMBER": rf"[+-]?({_FLOAT}|\d+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": r"[a-z]",
    "UCASE_LETTER": r"[A-Z]",
    "LETTER": r"[a-zA-Z]",
    "WORD": r"[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


def has_lazy_quantifier(pattern: str) -> bool:
    """Such as `*?`."""
    return bool(_LAZY_SIGN.search(_LITERAL.sub("x", pattern)))


def shared(first: Node, *others: Node) -> Node:
    """The texts that all of them match."""
    return _plain(*(_whole(other, negated=False) for other in others), first)


def opposite(node: Node) -> Node:
    """The texts that it does not match."""
    return _plain(_whole(node, negated=True), repeat(_ANY_CHAR))


def shortest(node: Node) -> Node:
    """Its texts that do not begin with another of them."""
    return _plain(Look(Sequence((node, _ANY_CHAR)), behind=False, negated=True), node)


def not_beginning_with(first: CharSet, node: Node) -> Node:
    """Its texts that begin with none of the characters."""
    return _plain(Look(chars(first), behind=False, negated=True), node)


def _whole(node: Node, negated: bool) -> Look:
    return Look(Sequence((node, Anchor.END)), behind=False, negated=negated)


def _plain(*items: Node) -> Node:
    return lookaround.as_tree(lookaround.without_assertions(Sequence(items), _MAX_DEPTH))
