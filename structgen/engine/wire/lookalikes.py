"""Finds a constraint in fields that a route does not know. Ignoring one would give free text in place of structure."""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any

import regex

from structgen.engine.errors import RequestError

_MOST_MEMBERS = 512  # Looked at inside wrappers, the shallowest first.
_MOST_CHARS = 2000  # Looked at in a string.

_WORD = regex.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# For a name's words, joined by single spaces. A long word may have one slip.
_NAMES_ONE = regex.compile(
    r"\b(?:guided\w*|regex\w*|[eg]?bnf|lark|schemas?|shema|schmea|scheam|tool choice|guide (?:json|choice)"
    r"|(?:grammar|structural|structured|constraint|constrained|jsonschema|guidedjson|response format){e<=1})\b"
)
_NAMES_SWITCH = regex.compile(
    r"\bjson (?:mode|object|output|only)$|^(?:(?:force|strict|as|output|response) )?json$"
    r"|\b(?:guided|structured|constrained)(?: (?:json|outputs?|decoding|generation))?$"
)
_ONLY_LABELS = regex.compile(r"\b(?:backend|id|name|version|fallback|hash)$|^(?:db|database|log|logging)\b")
_NAMES_FORM = regex.compile(r"\b(?:format|mime type|output type|response type|response model)$")
_NAMES_OPTIONS = regex.compile(r"\b(?:choices?|enum)$")
_NAMES_TOOLS = regex.compile(r"\b(?:tools|functions|function declarations)$")
_STATES_ONE = regex.compile(
    r'::=|\A\s*\??start: *["/(\[]|"(?:guided_\w+|json_schema|structured_outputs|structural_tag|\$schema)"'
    r'|"type": *"object"'
)
_REGEX_SIGN = regex.compile(r"[\\\[({|+*?^$]")
_TYPES = ("json_schema", "json_object", "structural_tag", "grammar", "regex")


def is_neutral(value: Any) -> bool:
    """Clients serialise their defaults, so these values always pass."""
    return value is None or value is False or value in ("", [], {})


def refuse_lookalikes(unknown: Mapping[str, Any], remedy: str) -> None:
    """Raise a RequestError that names the first constraint among these fields, or inside them."""
    pending = deque((name[:80], name[:80], value) for name, value in unknown.items())
    num_left = _MOST_MEMBERS
    while pending:
        place, name, value = pending.popleft()
        if not is_neutral(value) and (_is_named_so(name, value) or _is_shaped_so(value)):
            raise RequestError(f"looks like a constraint, but would not be enforced here; {remedy}", place)
        if isinstance(value, dict):
            members = ((f"{place}.{key[:80]}", key[:80], inner) for key, inner in value.items())
        elif isinstance(value, list):
            members = ((f"{place}[{index}]", "", inner) for index, inner in enumerate(value))
        else:
            continue
        taken = list(itertools.islice(members, num_left // 2))  # A long list leaves some for what follows it.
        pending += taken
        num_left -= len(taken)


def _is_named_so(name: str, value: Any) -> bool:
    """The value must be of a kind that the name could take: no number is a grammar, and `true` only sets a mode."""
    words = " ".join(_WORD.findall(name)).lower()
    if _ONLY_LABELS.search(words):
        return False
    match value:
        case str():
            text = value[:_MOST_CHARS]
            fits = ("json" in text and _NAMES_FORM.search(words)) or (words == "pattern" and _REGEX_SIGN.search(text))
        case list():
            fits = _NAMES_OPTIONS.search(words) or (isinstance(value[0], dict) and _NAMES_TOOLS.search(words))
        case dict():
            fits = _NAMES_FORM.search(words)
        case _:
            return value == 1 and bool(_NAMES_SWITCH.search(words))
    return bool(fits or _NAMES_SWITCH.search(words) or _NAMES_ONE.search(words))


def _is_shaped_so(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_STATES_ONE.search(value[:_MOST_CHARS]))
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    if kind in _TYPES or (kind == "object" and "properties" in value) or (kind == "array" and "items" in value):
        return True
    return {"properties", "required"} <= value.keys() or any(key in value for key in ("anyOf", "oneOf", "$defs"))
