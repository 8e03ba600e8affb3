"""Scoring a model on the held-out rows, through the engine and the client as a job would."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from typing import Any

import torch
from tqdm import tqdm

from structgen.client import exact_json
from structgen.client.batch.records import Record
from structgen.client.batch.scoring import Scores
from structgen.client.extract.schemas import Schema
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
    scores = Scores(Schema(schema), ignore_order=True)
    with (
        Engine(**flags, max_running_requests=_AT_ONCE, max_total_tokens=_MOST_KV_TOKENS) as engine,
        Client(engine, timeout=None) as client,
    ):
        results = client.extract_many((label.text for label in labels), schema, concurrency=_AT_ONCE, **options)
        for label, result in zip(labels, results, strict=True):
            value = exact_json.loads(result.text) if result.text else None
            error = str(result.error) if result.error else None
            scores.add(Record(label.place, value, result.fields, error), label.record)
            bar.update()
    return {name: counts.f1.value for name, counts in (scores.fields | {ALL_FIELDS: scores.overall}).items()}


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
