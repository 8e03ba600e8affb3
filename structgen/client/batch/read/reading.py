"""Reading the rows of any input: a file in one of several formats, a folder or standard input."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from structgen.client.batch.read.encodings import UNDECODED, WINDOWS_1252, detect_encoding
from structgen.client.batch.read.json_lines import read_json_lines
from structgen.client.batch.read.rows import Columns, Row, is_filler
from structgen.client.batch.read.tables import DELIMITERS, find_header, read_table
from structgen.client.errors import InputError

_FORMAT_OF_SUFFIX = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_IMAGE_SUFFIXES = frozenset({".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
_SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "__macosx"})


@dataclass(frozen=True)
class Reader:
    """Reads inputs. With no `format` or `encoding` it finds them out, and tells `notify` where that took a guess."""

    columns: Columns
    notify: Callable[[str], None]
    format: str | None = None  # "jsonl", "csv", "tsv", "text" (one document) or "lines" (one a line).
    encoding: str | None = None
    skip: Collection[Path] = ()  # The job's own files, resolved, in case they lie in the input folder.

    def rows(self, source: str) -> Iterator[Row]:
        """The rows of a path, or of standard input for "-". What spoils the whole input raises an InputError."""
        name = "standard input" if source == "-" else source
        try:
            if source != "-" and Path(source).is_dir():
                self._refuse_columns("a folder")
                yield from (self._file_row(path, Path(source)) for path in self._files(Path(source)))
            elif Path(source).suffix.lower() in _IMAGE_SUFFIXES:
                self._refuse_columns("an image")
                yield self._file_row(Path(source), Path(source).parent)
            else:
                with _regular_file(source) as path, self._open(path, name) as file:
                    yield from map(_checked, self._rows_of(file, source))
        except (InputError, OSError, UnicodeError) as error:
            raise InputError(f"{name}: {_reason(error)}") from None

    def _rows_of(self, file: TextIO, source: str) -> Iterator[Row]:
        kind = self.format or _FORMAT_OF_SUFFIX.get(Path(source).suffix.lower()) or self._guess_format(file, source)
        if kind == "jsonl":
            return read_json_lines(file, self.columns)
        if kind in ("csv", "tsv"):
            return read_table(file, self.columns, "\t" if kind == "tsv" else DELIMITERS)
        self._refuse_columns("plain text")
        file.seek(0)
        if kind == "lines":
            return (Row(f"line {n}", text=line.rstrip("\n")) for n, line in enumerate(file, 1) if line.strip())
        return iter([_text_row("stdin" if source == "-" else Path(source).name, file.read())])

    def _guess_format(self, file: TextIO, source: str) -> str:
        head = list(islice((line for line in file if not is_filler(line)), 2))
        if not head or head[0].strip() == "[" or any(line.lstrip().startswith(("{", "[{")) for line in head):
            return "jsonl"
        header = find_header(file, self.columns.text)
        if self.columns != Columns() or (header and (source == "-" or header.delimiter == "\t")):
            return "csv"
        if len(head) > 1 and source == "-":
            raise InputError(
                f"it is neither JSON Lines nor a table with a column {self.columns.text!r}; name the column with "
                "--text-column, or pass --format text for one document or --format lines for one a line"
            )
        if len(head) > 1:
            self.notify(f"Reading {source} as one document; see --format if it holds several.")
        return "text"

    def _open(self, path: Path, name: str) -> TextIO:
        encoding = detect_encoding(path, self.encoding)
        if encoding == WINDOWS_1252 and not self.encoding:
            self.notify(f"{name} is not UTF-8; reading it as Windows-1252. See --encoding.")
        return path.open(encoding=encoding, errors="surrogateescape")

    def _refuse_columns(self, kind: str) -> None:
        if self.columns != Columns():
            raise InputError(f"{kind} has no columns, so --text-column, --id-column and --expected do not apply")

    def _files(self, folder: Path) -> Iterator[Path]:
        if self.format not in (None, "text"):
            raise InputError(f"each file of a folder is one document, so --format {self.format} does not apply")
        for name in sorted(os.listdir(folder)):
            path = folder / name
            if name.startswith(".") or name.lower() in _SYSTEM_FILES or path.resolve() in self.skip:
                continue
            if path.is_dir() and not path.is_symlink():
                yield from self._files(path)
            else:
                yield path

    def _file_row(self, path: Path, folder: Path) -> Row:
        name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
        try:
            if not path.is_file():
                raise InputError("it is not a regular file" if path.exists() else "there is no such file")
            if path.suffix.lower() in _IMAGE_SUFFIXES:
                return Row(name, name, image=str(path))
            with self._open(path, name) as file:
                return _checked(_text_row(name, file.read()))
        except (InputError, OSError, UnicodeError) as error:
            return Row(name, name, problem=_reason(error))


def _text_row(name: str, text: str) -> Row:
    return Row(name, name, text, problem=None if text.strip() else "it is empty")


def _checked(row: Row) -> Row:
    if UNDECODED.search(f"{row.text}{row.id}"):
        return replace(row, text="", problem="it holds bytes or escapes that are not valid text; see --encoding")
    return row


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


@contextmanager
def _regular_file(source: str) -> Iterator[Path]:
    """A file that can be read more than once: the source itself, or a copy of a pipe."""
    if source != "-" and Path(source).is_file():
        yield Path(source)
        return
    with (
        nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as pipe,
        tempfile.TemporaryDirectory(prefix="structgen-") as folder,
    ):
        path = Path(folder, "input")
        with path.open("wb") as copy:
            shutil.copyfileobj(pipe, copy)
        yield path
