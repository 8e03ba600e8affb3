"""Labels that lie in a file of their own, and are matched to the documents by id."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from structgen.client.batch.read.definitions import RECORD_COLUMNS
from structgen.client.batch.read.reading import Reader
from structgen.client.batch.read.rows import Columns, Row, find_name
from structgen.client.errors import InputError

PICKED = "picked"  # The key with which an export marks a label that is no part of a random sample.


class _LabelColumns(Columns):
    """A label has no text, so `text` names the column of its id."""

    def locate(self, names: Sequence[str]) -> Columns:
        record = next((name for name in RECORD_COLUMNS if find_name(names, name)), None)
        if record is None or find_name(names, self.text) is None:
            raise InputError(f'each label needs a column "{self.text}", and its record as "value" or "expected"')
        return _LabelColumns(self.text, self.text, record)

    def row(self, place: str, record: dict[str, Any]) -> Row:
        name = find_name(list(record), self.text) or self.text
        if not isinstance(record.get(name), str | int | float) or not str(record[name]).strip():
            has_label = any(str(cell or "").strip() for cell in record.values())
            return Row(place, problem=f"it has no {self.text!r}" if has_label else None)
        # Each line of JSON Lines has keys of its own.
        label = next(filter(None, (find_name(list(record), column) for column in RECORD_COLUMNS)), None)
        if label is None and (other := next((key for key in record if isinstance(record[key], dict | list)), None)):
            return Row(place, problem=f'its record is under {other!r}; name that "value" or "expected"')
        columns = Columns("text", "id", "expected")
        row = columns.row(place, {"text": "-", "id": record[name], "expected": record[label] if label else None})
        return replace(row, is_picked=str(record.get(PICKED)).lower() == "true")  # A spreadsheet writes TRUE.


def is_labels_file(expected: str, source: str) -> bool:
    """Whether `--expected` names a file. A bare word is a column even if a file has that name, except for a folder."""
    return Path(source).is_dir() or (Path(expected).is_file() and (Path(expected).name != expected or "." in expected))


def load_labels(
    source: str, id_column: str | None, notify: Callable[[str], None], encoding: str | None = None
) -> dict[str, Row]:
    """The rows that have a label, by their ids as text, since a table cannot tell 7 from "7"."""
    if not Path(source).is_file():
        raise InputError(f"--expected {source}: there is no such file, and a folder has no columns")

    def rows_by(name: str) -> list[Row]:
        return list(Reader(_LabelColumns(name, name), notify, encoding=encoding, is_side_file=True).rows(source))

    try:
        try:
            rows = rows_by(id_column or "id")
        except InputError:
            if id_column is None:
                raise
            rows = rows_by("id")
    except InputError as error:
        raise InputError(f"--expected {error}") from None
    labels: dict[str, Row] = {}
    for row in rows:
        if row.problem:
            raise InputError(f"--expected {source}: {row.place}: {row.problem}")
        if row.expected is not None and (first := labels.setdefault(str(row.id), row)).expected != row.expected:
            raise InputError(f"--expected {source}: {row.place}: the id {row.id!r} has another label at {first.place}")
    return labels


def with_labels(rows: Iterable[Row], labels: dict[str, Row], notify: Callable[[str], None]) -> Iterator[Row]:
    """The rows, each with its label. After the last, `notify` hears of the labels that no row took."""
    left = dict(labels)
    for number, row in enumerate(rows, 1):
        has_no_id = row.id is None and row.problem  # A good row without one goes by its number.
        label = None if has_no_id else left.pop(str(number if row.id is None else row.id), None)
        yield replace(row, expected=label.expected, is_picked=label.is_picked) if label else row
    if first := next(iter(left.values()), None):
        notify(
            f"{len(left)} of the {len(labels)} labels are not used, as no document has their id "
            f"(first: {first.id!r}, {first.place})."
        )
