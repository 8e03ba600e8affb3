"""The file of the values in which records differ from their labels."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from structgen.client.batch.comparing import Mark
from structgen.client.batch.records import Record
from structgen.client.batch.write.formats import confidence_at, json_line, table_line
from structgen.client.errors import InputError

_COLUMNS = ["id", "pointer", "expected", "value", "confidence", "error"]
_DELIMITERS = {".jsonl": None, ".csv": ",", ".tsv": "\t"}


class MismatchFile:
    """JSON Lines, CSV or TSV with a line for each mismatch. It replaces no file but an earlier one of its kind."""

    def __init__(self, name: str) -> None:
        self.path = Path(name)
        if self.path.suffix.lower() not in _DELIMITERS:
            raise InputError(f"--mismatches {name}: name a .jsonl, .csv or .tsv file")
        self._delimiter = _DELIMITERS[self.path.suffix.lower()]
        self._header = "\ufeff" + table_line(_COLUMNS, self._delimiter) if self._delimiter else ""
        if self.path.exists() and not (self.path.is_file() and self._holds_mismatches()):
            raise InputError(f"--mismatches {name} exists and holds something else; choose another name")

    def _holds_mismatches(self) -> bool:
        with self.path.open(encoding="utf-8", errors="replace", newline="") as file:
            first = file.readline()
        if self._header:
            return first in ("", self._header)
        return not first or all(f'"{column}": ' in first for column in _COLUMNS)

    def write(self, mismatches: Iterable[tuple[Record, Mark]]) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(self._header)
                file.writelines(self._line(record, mark) for record, mark in mismatches)
        except OSError as error:
            raise InputError(f"cannot write --mismatches {self.path}: {error.strerror}") from None

    def _line(self, record: Record, mark: Mark) -> str:
        cells = [record.id, mark.pointer, mark.expected, mark.value, confidence_at(record, mark.pointer), record.error]
        return (
            table_line(cells, self._delimiter)
            if self._delimiter
            else json_line(dict(zip(_COLUMNS, cells, strict=True)))
        )
