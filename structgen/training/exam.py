"""Scoring a model on the held-out rows, through the engine and the client as a job would."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from jsonpointer import JsonPointer
from tqdm import tqdm

from structgen.client import exact_json
from structgen.client.batch.records import Record
from structgen.client.batch.scoring import Scores, ValueCounts
from structgen.client.extract.schemas import Schema
from structgen.client.extract.slots import Slot
from structgen.client.extract.spelling import Spelling
from structgen.client.pointers import child
from structgen.client.sync_client import Client
from structgen.engine.engine import Engine
from structgen.tuning import Label

ALL_FIELDS = "all fields"  # No field has this name, since theirs begin with a slash.
_AT_ONCE = 32
_MOST_KV_TOKENS = 32768


def examine(
    labels: list[Label], schema: Any, flags: Mapping[str, Any], options: Mapping[str, Any], bar: tqdm
) -> dict[str, float | None]:
    """The F1 of each field and of all, from 0 to 1. The order of a list's items does not count."""
    scores, root = Scores(Schema(schema), ignore_order=True), Spelling(Schema(schema)).root
    with (
        Engine(**flags, max_running_requests=_AT_ONCE, max_total_tokens=_MOST_KV_TOKENS) as engine,
        Client(engine, timeout=None) as client,
    ):
        results = client.extract_many((label.text for label in labels), schema, concurrency=_AT_ONCE, **options)
        for label, result in zip(labels, results, strict=True):
            value = exact_json.loads(result.text) if result.text else None
            error = str(result.error) if result.error else None
            scores.add(Record(label.place, value, result.fields, error), as_taught(label.record, root))
            bar.update()
    return by_declared_field(scores, root)


def as_taught(label: Any, slot: Slot) -> Any:
    """A label with only the schema's keys. One that it leaves out is null, so that a value there is a false find."""
    if isinstance(label, list):
        return [as_taught(item, slot.inner(index)) for index, item in enumerate(label)]
    if not isinstance(label, dict):
        return label
    lacking = [key for key, inner in slot.members.items() if inner.is_nullable or inner.types == ["array"]]
    return dict.fromkeys(lacking) | {key: as_taught(label[key], slot.inner(key)) for key in label if slot.asks_for(key)}


def by_declared_field(scores: Scores, root: Slot) -> dict[str, float | None]:
    """The keys of a map are a document's words, which no file may hold, so they are pooled under `*`."""
    pooled: dict[str, ValueCounts] = defaultdict(ValueCounts)
    for field, counts in scores.fields.items():
        name, slot = "", root
        for key in JsonPointer(field).parts:
            name = child(name, key if key in slot.members else "*")
            slot = slot.item if key == "*" and slot.items else slot.inner(key)
        pooled[name].right += counts.right
        pooled[name].found += counts.found
        pooled[name].expected += counts.expected
    return {name: counts.f1.value for name, counts in (pooled | {ALL_FIELDS: scores.overall}).items()}


def free_memory() -> None:
    """Give back what a model that was dropped held, before the next one is loaded."""
    gc.collect()
    torch.cuda.empty_cache()


def report(scores: Mapping[str, Any]) -> str:
    """The table of a `Tuning`'s scores, and whether tuning helped."""
    if not scores["rows"]:
        return "No row was held out, so there is no score."
    before, after = scores["before"], scores["after"]
    names = [*(name for name in after | before if name != ALL_FIELDS), ALL_FIELDS]
    width = max(map(len, names))
    lines = [f"F1 on {scores['rows']} held-out rows:", f"{'field':<{width}}  before   after"]
    for name in names:
        cells = ("-" if (f1 := side.get(name)) is None else f"{f1:.1%}" for side in (before, after))
        lines.append(f"{name or '(value)':<{width}}" + "".join(f"{cell:>8}" for cell in cells))
    if (after[ALL_FIELDS] or 0) <= (before[ALL_FIELDS] or 0):
        lines.append("Tuning did not help on these rows. Keep the untuned model, or label more rows and check them.")
    return "\n".join(lines)
