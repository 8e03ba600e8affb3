"""Reduces unfinished JSON to an outline: two texts with the same outline can go on in the same ways.

Where a schema treats an object's or array's members independently, a finished member has no bearing on the rest,
and stands as `_`. In a string that has only length bounds, only the length counts. All else is kept as written.
"""

from __future__ import annotations

import json
from typing import NamedTuple

from structgen_grammars.jsontext.lexer import START, Lexer
from structgen_grammars.jsontext.paths import Steps, after_lexeme, awaits_key
from structgen_grammars.jsontext.strings import split_string
from structgen_grammars.matching.memo.sites import OPAQUE, ROOT, Site


class Outline(NamedTuple):
    """The outline of the valid start of a document. The other fields follow from its `text`."""

    text: bytes = b""
    in_free_string: bool = False  # It ends between two characters of a string in which only the length counts.
    lexer: Lexer = START
    path: Steps = ()
    containers: tuple[tuple[Site, int], ...] = ()  # The open ones, each with its start in `text`

    def after(self, data: bytes, sites: list[Site]) -> Outline:
        """The outline once `data` is added."""
        text, _, lexer, path, containers = self
        lexemes, lexer = lexer.feed(data)
        num_copied = 0

        def awaited() -> Site:
            return _member(containers[-1][0], path[-1], sites) if path else sites[ROOT]

        for lexeme, _, end in lexemes:
            text += data[num_copied:end]
            num_copied, start = end, len(text) - len(lexeme)
            ends_value = lexeme in b"}]" or not (lexeme in b"{[,:" or awaits_key(path))
            if lexeme in b"{[":
                containers = (*containers, (awaited(), start))
            elif lexeme in b"}]":
                start, containers = containers[-1][1], containers[:-1]
            path = after_lexeme(path, lexeme)
            if ends_value and (not path or _is_independent(containers[-1][0], path[-1])):
                text = text[:start] + b"_"
        text += data[num_copied:]
        if not lexer.begun.startswith(b'"') or (length := awaited().length) is None:
            return Outline(text, False, lexer, path, containers)
        whole, unfinished = split_string(lexer.begun[1:])
        begun = b'"' + b"x" * min(len(whole), length) + unfinished
        return Outline(text[: -len(lexer.begun)] + begun, not unfinished, Lexer(lexer.mode, begun), path, containers)


def _is_independent(container: Site, step: int | bytes | None) -> bool:
    return (container.items if isinstance(step, int) else container.members) is not None


def _member(container: Site, step: int | bytes | None, sites: list[Site]) -> Site:
    if isinstance(step, int):
        return sites[container.items or OPAQUE]
    return sites[container.members.get(json.loads(step), OPAQUE) if step and container.members else OPAQUE]
