"""Reads the notations that differ from JSON only in their lexemes. Each reader gives a value and where it ends."""

import json
import re
from typing import Any

from structgen_grammars.schema.styles.table import BLANKS, Style
from structgen_grammars.schema.validator import parse_json

_GAP = f"[{BLANKS}]*+"
_PYTHON_LEXEME = re.compile(rf"""{_GAP}(?:(['"])((?:\\.|(?!\1)[^\\])*+)\1|([][{{}}(),:]|[\w.+-]+))""", re.DOTALL)
_KEYWORD = re.compile(rf"{_GAP}([^=()]++)=")
_IN_JSON = {"True": "true", "False": "false", "None": "null", "(": "{", ")": "}", "\\'": "'", '"': '\\"'}


class SpeltFloat(float):
    """It keeps the digits that it was read from."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def json_text(value: Any) -> str:
    """The JSON of a value that was read in a style, with every digit."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json_text(key)}: {json_text(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(json_text, value)) + "]"
    return value.spelling if isinstance(value, SpeltFloat) else json.dumps(value, ensure_ascii=False)


def read_bare_keys(text: str, at: int, style: Style) -> tuple[Any, int]:
    quote, stops = re.escape(style.closing), re.escape(style.not_in_keys)
    string, word = rf"{_GAP}{quote}(?P<string>.*?){quote}", rf"{_GAP}(?P<mark>[][{{}},]|[\w.+-]+)"
    lexeme = re.compile(rf"{string}|(?<=[{{,])(?P<key>[^{stops}]++):|{word}", re.DOTALL)
    parts: list[str] = []
    depth = 0
    while depth or not parts:
        if not (found := lexeme.match(text, at)):
            raise ValueError(f"the value is unfinished or malformed at character {at}")
        if found["key"]:
            parts.append(json.dumps(found["key"].strip(BLANKS)) + ":")
        elif mark := found["mark"]:
            parts.append(_IN_JSON.get(mark, mark) if style.python else mark)
        else:
            parts.append(json.dumps(found["string"]))
        at, depth = found.end(), depth + (parts[-1] in ("[", "{")) - (parts[-1] in ("]", "}"))
    return parse_json(" ".join(parts), SpeltFloat), at


def read_python(text: str, at: int) -> tuple[Any, int]:
    """A literal, or keyword arguments in parentheses."""
    parts: list[str] = []
    opened: list[str] = []
    while opened or not parts:
        if opened == ["("] and parts[-1] in ("{", ",") and (found := _KEYWORD.match(text, at)):
            parts.append(json.dumps(found[1]) + ":")
        elif not (found := _PYTHON_LEXEME.match(text, at)):
            raise ValueError(f"the value is unfinished or malformed at character {at}")
        elif mark := found[3]:
            parts.append(_IN_JSON.get(mark, mark))
            opened[-1:] = [] if mark in ")]}" else opened[-1:] + [mark] * (mark in "([{")
        else:
            inside = re.sub(r'\\.|"', lambda escape: _IN_JSON.get(escape[0], escape[0]), found[2])
            parts.append(json.dumps(json.loads(f'"{inside}"', strict=False)))
        at = found.end()
    return parse_json(" ".join(parts), SpeltFloat), at


def parse_python(text: str) -> Any:
    """Only the value of a text that is one literal."""
    value, end = read_python(text, 0)
    if text[end:].strip(BLANKS) or text.lstrip(BLANKS).startswith("("):
        raise ValueError("the text is not one literal")
    return value
