"""The notation that Lark, xgrammar's EBNF and Rust's regexes have in common."""

from structgen_grammars.regex import charsets
from structgen_grammars.regex.tree import REPEAT_SIGNS, Chars, Repeat

_SIGN_OF_COUNTS = {counts: sign for sign, counts in REPEAT_SIGNS.items()}


def escape(code_point: int) -> str:
    """A character that no syntax can mistake for its own."""
    char = chr(code_point)
    return char if char.isascii() and char.isalnum() else rf"\U{code_point:08x}"


def char_class(node: Chars) -> str:
    """Such as `[a-z0-9]`."""
    return charsets.spell(node.ranges, escape)


def counts(node: Repeat) -> str:
    """Such as `*` or `{2,5}`."""
    return _SIGN_OF_COUNTS.get((node.least, node.most)) or f"{{{node.least},{node.most or ''}}}"
