"""The caller's labelled rows: what is wrong with them, and which are held out."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jsonpointer import JsonPointer, resolve_pointer, set_pointer

from structgen.client import exact_json
from structgen.client.errors import InputError
from structgen.client.extract.documents import as_document
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.extract.slots import Slot
from structgen.client.pointers import child, is_within
from structgen.training.answers import Untaught
from structgen.training.lessons import Teacher
from structgen.training.passages import Passage
from structgen.tuning import Label
from structgen_grammars import GrammarError

_LEAST_HELD_OUT, _MOST_HELD_OUT = 5, 200
_LONGEST_SHOWN = 160


def labels_of(rows: Iterable[Any]) -> list[Label]:
    """From pairs of a text and its record, as `examples` takes them."""
    labels = []
    for number, row in enumerate(rows, 1):
        if not (isinstance(row, Label) or (isinstance(row, tuple | list) and len(row) == 2)):
            raise InputError(f"label {number} must be a pair of a text and its record")
        labels.append(row if isinstance(row, Label) else Label(f"label {number}", row[0], plain_data(row[1])))
    return labels


def checked(label: Label, schema: Schema, teacher: Teacher, notify: Callable[[str], None]) -> Passage | None:
    """A label's whole document, or None if nothing can be learnt from it. Each fault is reported."""
    try:
        text = as_document(label.text).text
        answer, causes = _without_faults(label.record, schema)
        passage = Passage(text, answer, text)
        lesson = teacher.lesson(passage)
    except (InputError, GrammarError) as error:
        notify(f"{label.place}: {error}; the row is left out")
        return None
    for pointer in lesson.given_up:
        outer = next((place for place in causes if is_within(pointer, place)), None)
        if outer is None:
            causes[pointer] = _refusal(label.record, pointer, teacher.spelling.root)
    for pointer, cause in causes.items():
        notify(f"{label.place}: {pointer or 'the record'} is left out: {cause[:_LONGEST_SHOWN]}")
    return passage if lesson.choices or not causes else None


def _without_faults(record: Any, schema: Schema) -> tuple[Any, dict[str, str]]:
    """The record with each value that breaks the schema marked, and the causes by pointer."""
    answer, causes = copy.deepcopy(record), dict(_violations(schema.errors(record)))
    for pointer in causes:
        value = resolve_pointer(record, pointer, None)
        # What a list or object has too much of, the grammar finds, and the rest of it is still taught.
        if not isinstance(value, dict | list):
            answer = set_pointer(answer, pointer, Untaught(value)) if pointer else Untaught(value)
    return answer, causes


def _violations(errors: list[Any]) -> Iterator[tuple[str, str]]:
    for error in errors:
        pointer, kind = JsonPointer.from_parts(error.instance_path).path, error.kind
        if kind.name == "required":
            yield child(pointer, kind.property), "the label lacks it, and the schema requires it"
        elif kind.name == "additionalProperties":
            yield from ((child(pointer, name), "the schema has no such field") for name in kind.unexpected)
        elif kind.name in ("anyOf", "oneOf") and len(fitting := list(filter(_has_the_type, kind.context))) == 1:
            yield from _violations(fitting[0])  # An optional object's fault lies inside it.
        else:
            yield pointer, error.message


def _has_the_type(errors: list[Any]) -> bool:
    depth = min((len(error.instance_path) for error in errors), default=0)
    return not any(error.kind.name == "type" and len(error.instance_path) == depth for error in errors)


def _refusal(record: Any, pointer: str, root: Slot) -> str:
    """Why the grammar refused a value that the validator did not."""
    value, slot = record, root
    for part in JsonPointer(pointer).parts:
        key = int(part) if isinstance(value, list) else part
        value, slot = resolve_pointer(value, child("", key), None), slot.inner(key)
    shown = exact_json.dumps(value)[: _LONGEST_SHOWN // 2]
    if any(slot.values("x-verbatim")):
        return f"{shown} must be a quote of whole words, and is not in the text"
    return f"{shown} is not a value that the schema lets the model write"


def held_out(digests: Iterable[str], share: float, seed: int) -> set[str]:
    """The texts to score on. Rows of one text go together, or the model would have seen its test."""
    distinct = sorted(set(digests))
    wanted = min(max(round(share * len(distinct)), min(_LEAST_HELD_OUT, len(distinct) // 4), 1), _MOST_HELD_OUT)
    return set(random.Random(seed).sample(distinct, min(wanted, len(distinct) - 1))) if share else set()
