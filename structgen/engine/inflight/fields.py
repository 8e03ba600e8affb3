"""`meta_info.fields`: where each leaf value lies in the output, and how sure the model was of it.

A value's confidence is the product of the probabilities of the tokens that decided it. Those are more than the
tokens inside it, because tokens pay no heed to JSON's boundaries:

- The choice begins at the colon, comma or bracket before the value. A model that writes `":` and not `":"` has
  ruled out a string before the value starts.
- A number is decided only by what follows it: `12` could still have become `125`.

A token that decides two neighbouring values counts in full for both, which errs towards doubt.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.ipc.messages import TokenConfidence
from structgen_grammars.jsontext.lexer import lexemes_of
from structgen_grammars.jsontext.paths import Steps, after_lexeme, awaits_key, pointer_of

# Each pointer repeats the keys above it, so together they could be as long as the square of the text.
_POINTER_CHARS_PER_CHAR = 256


@dataclass(slots=True)
class OutputToken:
    """One generated token. One that adds no text (part of a character, an end marker) repeats the `end` before it."""

    end: int  # The length of the output text, in characters, once this token is decoded.
    confidence: TokenConfidence
    forced: bool


@dataclass(slots=True)
class _WrittenLeaf:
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
    starts = [0, *[token.end for token in tokens[:-1]]]
    # A token without text belongs to the character that it begins, or to the place after the last.
    ends = [token.end if token.end > begin else begin + 1 for token, begin in zip(tokens, starts, strict=False)]
    leaves = _json_leaves(text, start) if is_json else [_WrittenLeaf("", (start, len(text)), (start, len(text) + 1))]
    reports, room = [], _POINTER_CHARS_PER_CHAR * len(text)
    for leaf in leaves:
        if (room := room - len(leaf.pointer)) < 0:
            cause = f"the fields' pointers are over {_POINTER_CHARS_PER_CHAR} times as long as the output"
            raise RequestError(f"{cause}. Use shorter keys or less nesting", "return_fields")
        first, last = leaf.decided_in
        if last > len(text) and leaf.pointer:
            break  # A number in a container that was cut off may have had more digits.
        report = _report(leaf, tokens[bisect_right(ends, first) : bisect_left(starts, last)])
        if source_spans and leaf.pointer in source_spans:
            report["source_span"] = list(source_spans[leaf.pointer])
        reports.append(report)
    return reports


def _report(leaf: _WrittenLeaf, tokens: Sequence[OutputToken]) -> dict[str, Any]:
    probability, allowed_mass, forced = 1.0, 1.0, True
    for token in tokens:
        probability *= token.confidence.probability
        if token.confidence.allowed_mass < allowed_mass:
            allowed_mass = token.confidence.allowed_mass
        forced = forced and token.forced
    return {
        "pointer": leaf.pointer,
        "span": list(leaf.span),
        "confidence": min(1.0, probability),
        "allowed_mass": allowed_mass,
        "forced": forced,
    }


def _json_leaves(text: str, start: int) -> Iterator[_WrittenLeaf]:
    """Those of a JSON text, or of the beginning of one."""
    path: Steps = ()
    previous, marks = b"", [start]  # The last lexeme, and where the brackets, colons and commas so far stand
    for lexeme, begin, end in lexemes_of(text, start):
        if previous + lexeme in (b"[]", b"{}"):
            yield _WrittenLeaf(pointer_of(path[:-1]), (marks[-1], end), (marks[-2], end))
        if lexeme in b"[]{}:,":
            marks.append(begin)
        elif not awaits_key(path):
            is_number = lexeme[-1:].isdigit()
            if not (is_number or lexeme.startswith(b'"') or lexeme in (b"true", b"false", b"null")):
                return  # The text was cut inside a word.
            yield _WrittenLeaf(pointer_of(path), (begin, end), (marks[-1], end + is_number))
        previous, path = lexeme, after_lexeme(path, lexeme)
        if not path:
            return
