"""The caller's labelled rows: which can be used, what the caller is told of them, and which are held out."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from decimal import Decimal, InvalidOperation
from typing import Any

from structgen.client import exact_json
from structgen.client.errors import InputError
from structgen.client.extract.convert.mention import TypedMention
from structgen.client.extract.documents import Document, as_document
from structgen.client.extract.evidence import Evidence
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.extract.slots import slotted
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.tree import tree_of
from structgen.client.pointers import is_within
from structgen.client.seen import seen_digest
from structgen.training.faults import refusal, respelt, without_faults
from structgen.training.lessons import Teacher
from structgen.training.passages import Passage
from structgen.tuning import Label
from structgen_grammars import GrammarError

_LEAST_HELD_OUT, _MOST_HELD_OUT = 5, 200
_END_SHOWN = 100  # Characters at each end of a long cause, which has the value first and the reason last.
_RIVAL_LOCALES = ("en_GB", "en_US", "de_DE")  # Between them they have both orders of a date and both decimal marks.


def labels_of(rows: Iterable[Any]) -> list[Label]:
    """From pairs of a text and its record, as `examples` takes them."""
    return [row if isinstance(row, Label) else _label(f"label {number}", row) for number, row in enumerate(rows, 1)]


def _label(place: str, pair: Any) -> Label:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise InputError(f"{place} must be a pair of a text and its record")
    text, record = pair
    if isinstance(text, Document) and text.images:
        raise InputError(f"{place} has images, and only texts can be tuned on")
    try:
        return Label(place, text.text if isinstance(text, Document) else text, plain_data(record))
    except ValueError as error:
        raise InputError(f"{place} has a record that is not JSON data: {error}") from None


def usable(
    labels: list[Label], schema: Schema, teacher: Teacher, notify: Callable[[str], None]
) -> list[tuple[Label, Passage]]:
    """The labels from which something can be learnt, each with its whole document."""
    rows = []
    for label in labels:
        if isinstance(label.text, str):
            label = replace(label, record=respelt(label.record, teacher.spelling.root, label.text))
        if whole := checked(label, schema, teacher, notify):
            rows.append((label, whole))
    kept = [label for label, _ in rows]
    for notice in (*_disagreements(kept), *_other_locales(kept, teacher.spelling)):
        notify(notice)
    return rows


def checked(label: Label, schema: Schema, teacher: Teacher, notify: Callable[[str], None]) -> Passage | None:
    """A label's whole document, or None if nothing can be learnt from it. Each fault is reported."""
    try:
        text = as_document(label.text).text
        answer, causes = without_faults(label.record, schema)
        passage = Passage(text, answer, text)
        lesson = teacher.lesson(passage)
    except (InputError, GrammarError) as error:
        notify(f"{label.place}: {error}; the row is left out")
        return None
    for pointer in lesson.given_up:
        if not any(is_within(pointer, place) for place in causes):
            causes[pointer] = refusal(label.record, pointer, teacher.spelling.root, text)
    for pointer, cause in causes.items():
        shown = cause if len(cause) <= 2 * _END_SHOWN else f"{cause[:_END_SHOWN]} ... {cause[-_END_SHOWN:]}"
        notify(f"{label.place}: {pointer or 'the record'} is left out: {shown}".replace("\n", r"\n"))
    return passage if lesson.choices or not causes else None


def _disagreements(labels: list[Label]) -> Iterator[str]:
    firsts: dict[str, Label] = {}
    for label in labels:
        first = firsts.setdefault(seen_digest(label.text), label)
        if exact_json.identity(first.record) != exact_json.identity(label.record):
            yield f"{label.place} has the text of {first.place} and another record; both are used"


def _other_locales(labels: list[Label], spelling: Spelling) -> Iterator[str]:
    """A value that is read otherwise than it is labelled cannot be quoted, so the model must learn to work it out."""
    found: dict[str, list[tuple[Label, TypedMention]]] = {}
    for label in labels:
        for locale, mention in dict(_rival_mentions(label, spelling)).items():
            found.setdefault(locale, []).append((label, mention))
    if found:
        locale = max(found, key=lambda name: len(found[name]))
        (label, mention), count = found[locale][0], len(found[locale])
        yield (
            f"{label.place} takes {mention.spelling} as {mention.value}, which is not how it will be read "
            f"({count} such row{'s' * (count != 1)}). If the labels are right, tune with a locale that reads it so, "
            f"such as --locale {locale.replace('_', '-')}."
        )


def _rival_mentions(label: Label, spelling: Spelling) -> Iterator[tuple[str, TypedMention]]:
    """The mentions that give a label's value only under another locale."""
    own, rivals = Evidence(label.text, spelling.locale), {name: Evidence(label.text, name) for name in _RIVAL_LOCALES}
    for _, slot, leaf in slotted(tree_of(Result(label.record, partial=True), (0, 0)), spelling.root):
        for kind, _ in slot.convertible if leaf.value is not None else ():
            if not _mention_of(leaf.value, kind, own):
                found = {name: _mention_of(leaf.value, kind, evidence) for name, evidence in rivals.items()}
                yield from ((name, mention) for name, mention in found.items() if mention)


def _mention_of(value: Any, kind: str, evidence: Evidence) -> TypedMention | None:
    try:
        wanted = Decimal(value) if kind == "decimal" and isinstance(value, str) else exact_json.identity(value)
        return next((mention for mention in evidence.typed(kind) if mention.value == wanted), None)
    except InvalidOperation:
        return None


def held_out(digests: Iterable[str], share: float, seed: int) -> set[str]:
    """The texts to score on. Rows of one text go together, or the model would have seen its test."""
    distinct = sorted(set(digests))
    if not share or len(distinct) < 2:
        return set()
    wanted = min(max(round(share * len(distinct)), min(_LEAST_HELD_OUT, len(distinct) // 4), 1), _MOST_HELD_OUT)
    return set(random.Random(seed).sample(distinct, min(wanted, len(distinct) - 1)))
