"""The rows of an input file, and the columns that they are read from."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from structgen.client import exact_json
from structgen.client.errors import InputError

_UNDECODED = re.compile("[\ud800-\udfff]")  # What `surrogateescape` leaves in the place of a bad byte.


@dataclass(frozen=True)
class Row:
    """One document, or the `problem` that keeps a row from being one."""

    place: str  # For messages: "line 7", or a file's name.
    id: Any = None  # None where the row gives none.
    text: str = ""
    image: str | None = None  # A path.
    expected: str | None = None  # JSON text.
    problem: str | None = None
    kept: str | None = None  # JSON text: the cells of the columns that are carried into the output, by name.
    file: str | None = None  # The path of a file to convert. Only that gives `text` and `pages`.
    file_bytes: int | None = None
    encoding: str | None = None  # The one that was given for it.
    pages: Sequence[Sequence[Any]] = ()  # The number of each, and its attachment.
    is_picked: bool = False  # Its label is of a row that was not drawn at random.
    earlier: tuple[Row, ...] = ()  # What earlier releases may have made of the same bytes. A journal stores none.

    def is_decoded(self) -> bool:
        return not _UNDECODED.search(f"{self.text}{self.id}")

    def kept_cells(self) -> dict[str, Any]:
        return exact_json.loads(self.kept) if self.kept else {}


@dataclass(frozen=True)
class Columns:
    """The names that the user asked for. Without `id`, a column called "id" is used if there is one."""

    text: str = "text"
    id: str | None = None
    expected: str | None = None
    keep: tuple[str, ...] = ()

    def locate(self, names: Sequence[str]) -> Columns:
        """These columns as a file spells them. Raises if one is missing."""
        options = [("--text-column", self.text), ("--id-column", self.id), ("--expected", self.expected)]
        for option, wanted in (*options, *(("--keep", name) for name in self.keep)):
            if wanted is not None and find_name(names, wanted) is None:
                listed = ", ".join(repr(name[:40]) for name in names[:20] if name.strip())
                raise InputError(f"no column {wanted!r}, only {listed}; name the right one with {option}")
        expected = self.expected and find_name(names, self.expected)
        keep = tuple(dict.fromkeys(find_name(names, name) or "" for name in self.keep))
        return Columns(find_name(names, self.text) or "", find_name(names, self.id or "id"), expected, keep)

    def names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.text, self.id, self.expected, *self.keep))))

    def row(self, place: str, record: dict[str, Any]) -> Row:
        """The row of a record whose keys are these columns, in any letter case."""

        def cell(column: str | None) -> Any:
            name = column and find_name(list(record), column)
            return record[name] if name else None

        row_id, text, expected = cell(self.id), cell(self.text), cell(self.expected)
        kept = exact_json.dumps({name: cell(name) for name in self.keep}) if self.keep else None
        row_id = (row_id.strip() or None) if isinstance(row_id, str) else row_id
        if isinstance(row_id, float) and row_id.is_integer():
            row_id = int(exact_json.identity(row_id))
        if self.id not in (None, self.text) and not isinstance(row_id, str | int):
            problem = f"{self.id!r} is {_kind(row_id)}; it must be a string or a whole number"
            return Row(place, problem=problem, kept=kept)
        if not isinstance(text, str) or not text.strip():
            problem = f"{self.text!r} is {_kind(text)}; it must hold the document's text"
            return Row(place, row_id, problem=problem, kept=kept)
        if expected is not None and not isinstance(expected, str):
            expected = exact_json.dumps(expected)
        return Row(place, row_id, text, expected=expected if expected and expected.strip() else None, kept=kept)


def parse_record(cell: str) -> Any:
    """The record in a cell: JSON, its Python spelling (which pandas writes) or a bare label. Raises ValueError."""
    try:
        return exact_json.loads(cell)
    except (ValueError, RecursionError) as error:
        try:
            return json.loads(json.dumps(ast.literal_eval(cell.strip())))
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            if not cell.lstrip().startswith(("{", "[")):
                return cell.strip()
            raise ValueError(f"not JSON: {error}") from None


def find_name(names: Sequence[str], wanted: str) -> str | None:
    """The name that is `wanted`, or failing that differs from it only in letter case and outer spaces."""
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if same_name(name, wanted)]
    if len(found) > 1:
        raise InputError(f"{len(found)} columns are called {wanted!r}; rename all but one")
    return found[0] if found else None


def same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def is_filler(line: str) -> bool:
    """Whether a line is blank, or the code fence that comes along when data is copied from a page."""
    stripped = line.strip()
    return not stripped or (stripped.startswith("```") and (stripped == "```" or stripped[3:].isalnum()))


def _kind(value: Any) -> str:
    return "missing or empty" if value is None or isinstance(value, str) else json.dumps(value)[:40]
