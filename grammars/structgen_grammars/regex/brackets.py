"""What other dialects write in a class, and Python and ECMA-262 would take for plain characters.

POSIX classes, nested sets and set operations are told from a class that merely lists `[`, `&`, `-` or `~`.
"""

import re

from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet
from structgen_grammars.schema.limits import MAX_NESTING

POSIX_CLASS = re.compile(r"\[:(\^?)([a-zA-Z]+):\]")
_POSIX_RANGES = {  # The first and last character of each range
    "alnum": "09AZaz",
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
OPERATORS = ("&&", "--", "~~")
_PIECE = re.compile(POSIX_CLASS.pattern + r"|\\[pPxuUN]\{[^}]*\}|\\.|\[\^?\]?|&&|--|~~|.", re.DOTALL)
_SIMPLE = re.compile(r"\[\^?+(?:\\.|(?!&&|--|~~)[^\[\]\\])++\]")
_OPERAND = re.compile(r"\\?[^\W_]|\[:")
_MAX_CLASS_PIECES = 2_000  # How far the end of a nested set is sought


def posix_class(name: str) -> CharSet:
    """The characters of `[:name:]`. Raises a ValueError if there is no such class."""
    if name not in _POSIX_RANGES:
        raise ValueError(f"[:{name}:] is not a POSIX class")
    ends = _POSIX_RANGES[name].encode()
    return charsets.of(zip(ends[::2], ends[1::2], strict=True))


def has_set_syntax(pattern: str, start: int) -> bool:
    """Whether the class that opens at `start` holds a nested set or a set operation.

    Raises a ValueError for a POSIX class that stands alone, as its writer cannot have meant its letters.
    """
    if (alone := POSIX_CLASS.match(pattern, start)) and alone[2] in _POSIX_RANGES:
        raise ValueError(f"the POSIX class {alone[0]} belongs inside a class, as in [{alone[0]}]")
    if _SIMPLE.match(pattern, start):
        return False
    pieces: list[str] = []
    depth, is_nested, has_operator = 0, False, False
    for found in _PIECE.finditer(pattern, start):
        piece, following = found[0], pattern[found.end() : found.end() + 1]
        if piece[0] == "[" and not (found[2] and depth):
            depth += 1
        elif piece == "]":
            depth -= 1
            if not depth:
                return is_nested or has_operator
            if following in ("*", "+", "?", "{"):  # It is repeated, so the class ended here.
                break
            is_nested = True
        elif piece in OPERATORS and not is_nested and following != "]":
            before_operand = piece != "--" and len(pieces) > 1 and _OPERAND.match(pattern, found.end())
            has_operator |= bool(before_operand) or _is_operand(pieces)
        pieces.append(piece)
        if depth > MAX_NESTING or ((depth > 1 or is_nested) and len(pieces) > _MAX_CLASS_PIECES):
            break
    return has_operator


def _is_operand(pieces: list[str]) -> bool:
    """Whether they end in a letter, digit, range or set. After other punctuation, `[+--]` is only more of it."""
    return len(pieces) > 1 and (any(map(str.isalnum, pieces[-1])) or (len(pieces) > 3 and pieces[-2] == "-"))
