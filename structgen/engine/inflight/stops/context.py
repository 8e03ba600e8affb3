"""What `^`, `$` and `\\b` can see: the kinds of character before and after a position.

A set of (before, after) contexts is an integer with one bit for each pair.
"""

from collections.abc import Callable

from structgen_grammars.regex.tree import Anchor

# EDGE is the start of the text before a position, and its end after one. `$` also holds before a LAST_NEWLINE.
EDGE, NEWLINE, LAST_NEWLINE, ASCII_WORD, OTHER_WORD, OTHER = KINDS = range(6)


def kind_of(char: str) -> int:
    """The kind of a character that is not the text's last newline."""
    if char.isalnum() or char == "_":
        return ASCII_WORD if char.isascii() else OTHER_WORD
    return NEWLINE if char == "\n" else OTHER


def context(before: int, after: int) -> int:
    """The set that holds one context."""
    return 1 << (before * len(KINDS) + after)


def _where(holds: Callable[[int, int], bool]) -> int:
    pairs = ((before, after) for before in KINDS for after in KINDS if before != LAST_NEWLINE or after == EDGE)
    return sum(context(*pair) for pair in pairs if holds(*pair))


def _word_edges(*word: int) -> int:
    return _where(lambda before, after: (before in word) != (after in word))


ANYWHERE = _where(lambda before, after: True)
# By kind, the contexts with such a character before the position, and those with one after it.
BEHIND = tuple(ANYWHERE & sum(context(kind, after) for after in KINDS) for kind in KINDS)
AHEAD = tuple(ANYWHERE & sum(context(before, kind) for before in KINDS) for kind in KINDS)
OF_ANCHOR = {
    Anchor.START: BEHIND[EDGE],
    Anchor.END: AHEAD[EDGE],
    Anchor.END_BUT_FOR_NEWLINE: AHEAD[EDGE] | AHEAD[LAST_NEWLINE],
    Anchor.LINE_START: BEHIND[EDGE] | BEHIND[LAST_NEWLINE] | BEHIND[NEWLINE],
    Anchor.LINE_END: AHEAD[EDGE] | AHEAD[LAST_NEWLINE] | AHEAD[NEWLINE],
    Anchor.WORD_EDGE: _word_edges(ASCII_WORD, OTHER_WORD),
    Anchor.NOT_WORD_EDGE: ANYWHERE ^ _word_edges(ASCII_WORD, OTHER_WORD),
    Anchor.ASCII_WORD_EDGE: _word_edges(ASCII_WORD),
    Anchor.NOT_ASCII_WORD_EDGE: ANYWHERE ^ _word_edges(ASCII_WORD),
}
