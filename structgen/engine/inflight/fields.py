"""`meta_info.fields`: where each leaf value lies in the output, and how sure the model was of it.

A value's confidence is the product of the probabilities of the tokens that decided it. Those are more than the
tokens inside it, because tokens pay no heed to JSON's boundaries:

- The choice begins at the colon, comma or bracket before the value. A model that writes `":` and not `":"` has
  ruled out a string before the value starts.
- A number is decided only by what follows it: `12` could still have become `125`.

A token that decides two neighbouring values counts in full for both, which errs towards doubt.
"""

from __future__ import annotations

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from structgen.engine.ipc.messages import TokenConfidence

__all__ = ["OutputToken", "field_reports"]

_LEXEME = re.compile(
    r"""\s*+(?:
        (?P<literal>"(?:[^"\\]++|\\.)*+"|true|false|null|\[\s*+\]|\{\s*+\})
      | (?P<number>-?\d++(?:\.\d++)?+(?:[eE][+-]?\d++)?+(?![.eE]))
      | (?P<mark>[\[\]{}:,])
    )""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class OutputToken:
    """One generated token. One that adds no text (part of a character, an end marker) repeats the `end` before it."""

    end: int  # The length of the output text, in characters, once this token is decoded.
    confidence: TokenConfidence
    forced: bool


@dataclass(frozen=True, slots=True)
class _Leaf:
    pointer: str
    span: tuple[int, int]
    decided_in: tuple[int, int]  # The characters whose tokens chose this value.


def field_reports(
    text: str,
    tokens: Sequence[OutputToken],
    *,
    is_json: bool = True,
    start: int = 0,
    source_spans: Mapping[str, Sequence[int]] | None = None,
) -> list[dict[str, Any]]:
    """Report on each scalar and empty container of the JSON at `text[start:]`, in the order written.

    Of a text that was cut short, the values that are whole are reported. Output that is not JSON is one value,
    with the empty pointer. `source_spans` gives, by pointer, where verbatim strings lie in the source.
    """
    starts = [0, *(token.end for token in tokens[:-1])]
    # A token without text belongs to the character that it begins, or to the place after the last.
    ends = [max(token.end, begin + 1) for token, begin in zip(tokens, starts, strict=False)]
    leaves = _json_leaves(text, start) if is_json else [_Leaf("", (start, len(text)), (start, len(text) + 1))]
    reports = []
    for leaf in leaves:
        first, last = leaf.decided_in
        if last > len(text) and leaf.pointer:
            break  # A number in a container that was cut off may have had more digits.
        report = _report(leaf, tokens[bisect_right(ends, first) : bisect_left(starts, last)])
        if source_spans and leaf.pointer in source_spans:
            report["source_span"] = list(source_spans[leaf.pointer])
        reports.append(report)
    return reports


def _report(leaf: _Leaf, tokens: Sequence[OutputToken]) -> dict[str, Any]:
    return {
        "pointer": leaf.pointer,
        "span": list(leaf.span),
        "confidence": min(1.0, math.prod((token.confidence.probability for token in tokens), start=1.0)),
        "allowed_mass": min([1.0, *(token.confidence.allowed_mass for token in tokens)]),
        "forced": all(token.forced for token in tokens),
    }


def _json_leaves(text: str, position: int) -> Iterator[_Leaf]:
    """Walk a JSON text, or the beginning of one, without recursion."""
    path: list[int | str | None] = []  # For each open container an index, a key, or None until the key is read.
    choice_start = position
    while match := _LEXEME.match(text, position):
        kind = match.lastgroup or ""
        lexeme, (begin, position) = match[kind], match.span(kind)
        if kind == "mark":
            choice_start = begin
            _step(path, lexeme)
        elif path and path[-1] is None:
            path[-1] = json.loads(lexeme)
        else:
            pointer = "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
            yield _Leaf(pointer, (begin, position), (choice_start, position + (kind == "number")))
        if not path:
            return


def _step(path: list[int | str | None], mark: str) -> None:
    if mark in "[{":
        path.append(0 if mark == "[" else None)
    elif path and mark in "]}":
        path.pop()
    elif path and mark == ",":
        path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
