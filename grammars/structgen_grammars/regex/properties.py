"""Unicode properties as the final check has them, whichever version of Unicode it was built with."""

import re
from functools import lru_cache

import jsonschema_rs

from structgen_grammars.regex import charsets
from structgen_grammars.regex.charsets import CharSet

_NAME = re.compile(r"\^?[\w .-]+((=|:|!=)[\w .-]+)?")
_BLOCK = 0x800  # The surrogates are one block.


@lru_cache(maxsize=64)
def characters(name: str) -> CharSet | None:
    """Those of `\\p{name}`, or None for an unknown property."""
    if not _NAME.fullmatch(name):
        return None
    escape = rf"\p{{{name}}}"
    try:
        has_some, has_only = (
            jsonschema_rs.Draft202012Validator({"pattern": pattern}).is_valid for pattern in (escape, f"^{escape}+$")
        )
    except ValueError:  # The check is then given the characters in place of the name.
        return charsets.unicode_property(escape)
    text, ranges = charsets.characters_below(0x110000), []
    blocks = [(start, start + _BLOCK) for start in range(0, len(text), _BLOCK) if start != 0xD800]
    for start, end in blocks:  # Its tables cannot be read, so blocks are halved until each is all in or all out.
        if has_only(block := text[start:end]):
            ranges.append((start, end - 1))
        elif has_some(block):
            blocks += (start, (start + end) // 2), ((start + end) // 2, end)
    return charsets.of(ranges)
