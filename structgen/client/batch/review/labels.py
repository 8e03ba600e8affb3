"""A job's verdicts as labels, which `--examples` and `structgen tune` read."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from structgen.client.batch.journal import Journal, file_digest
from structgen.client.batch.read.labels import PICKED
from structgen.client.batch.write.formats import json_line
from structgen.client.errors import InputError


def label_lines(journal: Journal, notify: Callable[[str], None]) -> list[bytes]:
    """{"id", "text", "value"} for each reviewed text, in the input's order. Those outside the audit are marked."""
    labels, audited = list(journal.verdicts.labels()), journal.audited()
    lines = [
        json_line({"id": row.id, "text": row.text, "value": value} | ({} if number in audited else {PICKED: True}))
        for number, row, value in labels
        if row.text.strip()
    ]
    if images := len(labels) - len(lines):
        notify(f"{images} reviewed image{'s' * (images != 1)} left out, since a label needs a text.")
    if not lines:
        raise InputError("no text has been reviewed yet, so there are no labels to export")
    return [line.encode(errors="backslashreplace") for line in lines]


def export(journal: Journal, name: str, notify: Callable[[str], None]) -> int:
    """Write the labels to a file, and return how many there are. Only an untouched earlier export is replaced."""
    path, lines = Path(name), label_lines(journal, notify)
    setting = f"export {path.resolve().as_uri()}"
    if path.is_file() and path.stat().st_size and file_digest(path) != journal.setting(setting):
        raise InputError(f"{name} exists, and is not as an export of this job left it; delete it or name another file")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(lines))
    if path.is_file():
        journal.set(setting, file_digest(path))
    return len(lines)
