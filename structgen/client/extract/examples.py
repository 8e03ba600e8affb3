"""Worked examples: checking them, and choosing the ones that are most like a document."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from structgen.client import exact_json
from structgen.client.errors import InputError
from structgen.client.extract.convert.mention import TypedMention
from structgen.client.extract.evidence import Evidence, words_of
from structgen.client.extract.result import Result
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.extract.slots import Slot, slotted
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.tree import Column, leaves, tree_of, written


@dataclass(frozen=True)
class Example:
    """A text and its right record."""

    text: str
    record: Any
    spelling: Spelling

    @cached_property
    def answer(self) -> str:
        """What the model should write."""
        return exact_json.dumps(self.spelling.spell(self.record, Evidence(self.text, self.spelling.locale)))

    @cached_property
    def unfounded_columns(self) -> set[Column]:
        """The columns with a string that the text lacks, or has less often than the record does."""
        evidence, uses = Evidence(self.text, None), Counter(value for _, value in self.strings)
        return {column for column, value in self.strings if len(evidence.places(value)) < uses[value]}

    @cached_property
    def strings(self) -> list[tuple[Column, str]]:
        """Each string that the model should write, with its column."""
        tree = tree_of(Result(text=self.answer), (0, 0))
        return [(column, leaf.value) for column, leaf in leaves(tree) if isinstance(leaf.value, str)]

    @cached_property
    def readings(self) -> set[tuple[Column, bool]]:
        """The columns with a date that is spelt so that day and month could be swapped, and whether they were."""
        evidence, tree = Evidence(self.text, self.spelling.locale), tree_of(Result(self.record, partial=True), (0, 0))
        return {
            (column, leaf.value == mention.rival)
            for column, slot, leaf in slotted(tree, self.spelling.root)
            for mention in swappable_dates(slot, evidence)
            if leaf.value in (mention.value, mention.rival)
        }

    def misquoted(self) -> list[str]:
        """The pointers of the verbatim values that are not in the text."""
        if not self.spelling.schema.is_verbatim:
            return []
        tree = tree_of(Result(self.record, partial=True), (0, 0))
        sources = {True: self.text, "words": " ".join(self.text.split())}
        for _, slot, leaf in slotted(tree, self.spelling.root):
            modes = [mode for mode in slot.values("x-verbatim") if mode in (True, "words")]
            is_listed = exact_json.dumps(leaf.value) in slot.types
            is_quote = isinstance(leaf.value, str) and modes and not is_listed
            if is_quote and not (leaf.value and any(leaf.value in sources[mode] for mode in modes)):
                leaf.report = {"pointer": "", "span": [], "confidence": 0, "allowed_mass": 0, "forced": False}
        return [report["pointer"] for report in written(tree).fields]


class Examples:
    """All of a caller's examples. `notices` says what is amiss with them."""

    def __init__(self, given: Iterable[Any], shots: int | None, schema: Schema, spelling: Spelling) -> None:
        examples = [_checked(number, pair, schema, spelling) for number, pair in enumerate(given, 1)]
        if shots is not None and (shots < 1 or not examples):
            raise InputError(
                f"shots must be 1 or more, got {shots}" if examples else "shots needs examples to pick from"
            )
        faults = {number: found for number, example in enumerate(examples, 1) if (found := example.misquoted())}
        self.notices = [
            f"example {number} has a value at {', '.join(pointers)} that must be a quote and is not in its text; "
            "the model cannot write such an answer"
            for number, pointers in faults.items()
        ]
        if shots is not None and faults:
            number, pointers = next(iter(faults.items()))
            self.notices = [
                f"{len(faults)} of the {len(examples)} examples are passed over, because a value that must be a quote "
                f"is not in their text (the first is example {number}, at {pointers[0]})"
            ]
        self.fixed = examples if shots is None else []
        self._pool = [] if shots is None else [one for number, one in enumerate(examples, 1) if number not in faults]
        self.is_empty = not (self.fixed or self._pool)
        self._shots = shots or 0
        self._index = _index_of(self._pool) if self._pool else None

    def nearest(self, text: str) -> list[Example]:
        """The `shots` examples that share the most telling words with a text, the nearest last."""
        if self._index is None:
            return []
        scores = self._index.get_scores(_terms(text))
        return [self._pool[index] for index in (-scores).argsort(kind="stable")[: self._shots]][::-1]


def swappable_dates(slot: Slot, evidence: Evidence) -> list[TypedMention]:
    """The dates on offer for a slot of which nothing is in doubt but whether the day is first."""
    mentions = evidence.typed("date") if any(kind == "date" for kind, _ in slot.convertible) else ()
    return [one for one in mentions if one.rival and not one.doubt and _has_sure_year(one)]


def _has_sure_year(date: TypedMention) -> bool:
    """Two figures that were put in the last century might have meant this one."""
    year = str(date.value)[:4]
    return year == str(date.rival)[:4] and (year in date.spelling or year.startswith("20"))


def _index_of(examples: list[Example]) -> Any:
    import bm25s

    index = bm25s.BM25()
    index.index([_terms(example.text) for example in examples], show_progress=False)
    return index


def _terms(text: str) -> list[str]:
    return list(dict.fromkeys(words_of(text))) or ["?"]  # bm25s takes no empty list.


def _checked(number: int, example: Any, schema: Schema, spelling: Spelling) -> Example:
    if not (isinstance(example, tuple | list) and len(example) == 2 and isinstance(example[0], str)):
        raise InputError(f"example {number} must be a pair of a text and its record")
    record = plain_data(example[1])
    if violation := schema.violation(record):
        path, message = violation
        raise InputError(f"example {number} does not fit the schema at /{'/'.join(map(str, path))}: {message}")
    return Example(example[0].strip(), record, spelling)
