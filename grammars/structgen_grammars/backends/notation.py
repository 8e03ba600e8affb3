"""The notation that Lark, xgrammar's EBNF and Rust's regexes have in common."""

from __future__ import annotations

from structgen_grammars.syntax.expression import Chars, Repeat


def escape(code_point: int) -> str:
    """A character that no syntax can mistake for its own."""
    char = chr(code_point)
    return char if char.isascii() and char.isalnum() else rf"\U{code_point:08x}"


def char_class(node: Chars) -> str:
    """Such as `[a-z0-9]`."""
    return f"[{''.join(f'{escape(low)}-{escape(high)}' for low, high in node.ranges)}]"


def counts(node: Repeat) -> str:
    """Such as `*` or `{2,5}`."""
    signs = {(0, None): "*", (1, None): "+", (0, 1): "?"}
    return signs.get((node.least, node.most)) or f"{{{node.least},{node.most or ''}}}"
