"""Strings worth trying in an output, since bytes picked at random would seldom hit upon them."""

from __future__ import annotations

import json
import random
import warnings
from dataclasses import dataclass

from structgen_grammars.check.derivations import UndecidedError, draw_text
from structgen_grammars.errors import GrammarError
from structgen_grammars.regex.python import parse_regex
from structgen_grammars.regex.tree import shortest_lengths

SOURCE = "Some example text, from which verbatim strings are taken: 42 of them, on 2024-05-17."
_MAX_HINTS = 300
_MAX_SAMPLE_CHARS = 200
_COMMON = (
    *("example", "2024-05-17", "2024-05-17T09:30:00Z", "09:30:00Z", "P3D", "name@example.com", "https://example.com/"),
    *("192.0.2.1", "2001:db8::1", "123e4567-e89b-42d3-a456-426614174000", "/a/b", "1.5"),
)


@dataclass(frozen=True, slots=True)
class Hints:
    """Each is the inside of a JSON string with its closing quote."""

    keys: list[bytes]
    values: list[bytes]


def find_hints(schema_text: str) -> Hints:
    """The schema's property names in its own order, and strings that fit common formats and its patterns."""
    keys: list[str] = []
    patterns: list[str] = []

    def note(node: dict[str, object]) -> dict[str, object]:
        if isinstance(properties := node.get("properties"), dict):
            keys.extend(properties)
        if isinstance(by_pattern := node.get("patternProperties"), dict):
            patterns.extend(by_pattern)
        if isinstance(pattern := node.get("pattern"), str):
            patterns.append(pattern)
        return node

    json.loads(schema_text, object_hook=note)
    samples = [sample for pattern in list(dict.fromkeys(patterns))[:_MAX_HINTS] for sample in _samples(pattern)]
    return Hints(_spell(keys), _spell([*_COMMON, *samples]))


def _spell(strings: list[str]) -> list[bytes]:
    distinct = list(dict.fromkeys(strings))[:_MAX_HINTS]
    return [json.dumps(text, ensure_ascii=False)[1:].encode(errors="replace") for text in distinct]


def _samples(pattern: str) -> list[str]:
    """Python's dialect is near enough to ECMA's, for a hint that is wrong is only refused."""
    try:
        with warnings.catch_warnings(action="ignore"):
            root = parse_regex("(?a)" + pattern)
        if max(shortest_lengths(root).values()) > _MAX_SAMPLE_CHARS:
            return []
        return [draw_text(root, random.Random(seed), str) for seed in range(2)]
    except (GrammarError, RecursionError, UndecidedError):
        return []
