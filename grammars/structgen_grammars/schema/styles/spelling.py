"""Spells a JSON value in a style, as a chat template would."""

import json
import re
from typing import Any

from structgen_grammars.schema.styles.table import Style

_KINDS = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_SWAPPED = {"'": "\\'", '\\"': '"'}


def spell_arguments(value: Any, style: Style) -> str:
    """It does not check that the style can spell the value."""
    if style.is_call:
        return "(" + ", ".join(f"{key}={_literal(part, style)}" for key, part in value.items()) + ")"
    if not style.is_markup:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{spell_arguments(part, style)}" for key, part in value.items()) + "}"
        if isinstance(value, list):
            return "[" + ",".join(spell_arguments(part, style) for part in value) + "]"
        return style.closing + value + style.closing if isinstance(value, str) else json.dumps(value)
    elements, pad = [], "\n" * style.newlines
    for key, part in value.items() if isinstance(value, dict) else ((None, item) for item in value):
        if style.item and isinstance(part, dict | list):
            text = spell_arguments(part, style)
        else:
            text = part if isinstance(part, str) else _literal(part, style)
        opening, closing = style.element(key, _KINDS.get(type(part), "number"))
        elements.append(opening + pad + text + pad + closing)
    return "".join(elements)


def single_quoted(text: str) -> str:
    """The text as a Python literal, with JSON's escapes."""
    return f"'{for_single_quotes(json.dumps(text, ensure_ascii=False)[1:-1])}'"


def for_single_quotes(inside: str) -> str:
    """What stands inside a JSON string, as it would between single quotes."""
    return re.sub(r"\\.|'", lambda found: _SWAPPED.get(found[0], found[0]), inside)


def _literal(value: Any, style: Style) -> str:
    is_word = value is None or isinstance(value, bool)
    return repr(value) if is_word and style.python else json.dumps(value, ensure_ascii=False)
