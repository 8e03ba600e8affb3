"""Reading the rows of any input: a file in one of several formats, a folder or standard input."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from structgen.client.batch.read.documents import IMAGE_SUFFIXES, document_row
from structgen.client.batch.read.earlier import with_earlier_decodings
from structgen.client.batch.read.folders import files_in
from structgen.client.batch.read.json_lines import read_json_lines
from structgen.client.batch.read.parquet import read_parquet
from structgen.client.batch.read.rows import Columns, Row, is_filler
from structgen.client.batch.read.sources import first_bytes, inner_suffix, plain_file
from structgen.client.batch.read.tables import DELIMITERS, find_header, read_table
from structgen.client.batch.read.workbook import read_workbook
from structgen.client.encodings import SAMPLE_BYTES, encoding_of
from structgen.client.errors import InputError
from structgen.client.files.contents import File
from structgen.client.files.kinds import kind_of
from structgen.client.files.reading import file_at

_FORMAT_OF_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")
_OFFICE_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # Many a program calls its tab-separated text .xls.


@dataclass(frozen=True)
class Reader:
    """Reads inputs. With no `format` or `encoding` it finds them out, and tells `notify` where that took a guess."""

    columns: Columns
    notify: Callable[[str], None]
    format: str | None = None  # "jsonl", "csv", "tsv", "xlsx", "parquet", "text" (one document) or "lines".
    encoding: str | None = None
    skip: Collection[Path] = ()  # The job's own files, resolved, in case they lie in the input folder.
    delimiter: str | None = None  # It makes a file a table, unless its name or `format` says otherwise.
    is_side_file: bool = False  # `encoding` was given for another file, so it does not overrule Unicode.

    def rows(self, source: str) -> Iterator[Row]:
        """The rows of a path, or of standard input for "-". What spoils the whole input raises an InputError."""
        name = "standard input" if source == "-" else source
        try:
            if source != "-" and Path(source).is_dir():
                self._refuse_columns("a folder")
                yield from self._folder_rows(Path(source))
            elif Path(source).suffix.lower() in IMAGE_SUFFIXES:
                self._refuse_columns("an image")
                yield self._only_row(Path(source))
            elif self._is_one_document(source):
                if inner_suffix(source) in _OTHER_SPREADSHEETS and not self.format:
                    self.notify(f"{source} is no workbook, and is read as one document. For its rows, save it as XLSX.")
                self._refuse_columns("a document")
                yield self._only_row(Path(source))
            else:
                with plain_file(source) as path:
                    yield from map(_checked, self._rows_of(path, source, name))
        except (InputError, OSError, UnicodeError) as error:
            raise InputError(f"{name}: {_reason(error)}") from None

    def _is_one_document(self, source: str) -> bool:
        """Whether an input is a file to convert. A table is one only with --format text."""
        if source == "-" or not Path(source).is_file() or self.format not in (None, "text"):
            return False
        kind, suffix = kind_of(file_at(source)), inner_suffix(source)
        is_table = suffix in _FORMAT_OF_SUFFIX or (suffix in _OTHER_SPREADSHEETS and kind == "office")
        return kind != "text" and (self.format == "text" or not is_table)

    def _only_row(self, path: Path) -> Row:
        row = self._file_row(path, path.parent)
        if (row.file or row.image) and not row.encoding:
            self._tell_of_unused_encoding(str(path))
        return row

    def _tell_of_unused_encoding(self, name: str) -> None:
        """It is no error, since the flag may be meant for the examples or labels."""
        if self.encoding and not self.is_side_file:
            self.notify(f"--encoding does not apply to {name}, which is not a text file.")

    def _rows_of(self, path: Path, source: str, name: str) -> Iterator[Row]:
        kind = self.format or _FORMAT_OF_SUFFIX.get(inner_suffix(source)) or ("csv" if self.delimiter else None)
        if kind is None and first_bytes(path, 5) == b"PAR1\x15":
            kind = "parquet"
        if self.delimiter and kind not in ("csv", "tsv"):
            raise InputError(f"it is read as {kind}, so --delimiter does not apply; see --format")
        if not kind and inner_suffix(source) in _OTHER_SPREADSHEETS and first_bytes(path, 4) in _OFFICE_MAGIC:
            raise InputError(f"{inner_suffix(source)} files cannot be read; save it as XLSX or CSV")
        if not kind and kind_of(File(f"packed{inner_suffix(source)}", path)) != "text":
            raise InputError(
                "it is a document that must be converted, which cannot be done from a pipe or a packed file; save or "
                "unpack it first, or see --format"
            )
        if kind in ("parquet", "xlsx"):
            self._tell_of_unused_encoding(name)
        if kind == "parquet":
            yield from read_parquet(path, self.columns)
        elif kind == "xlsx":
            yield from read_workbook(path, self.columns, lambda words: self.notify(f"{name} {words}"))
        else:
            with self._open(path, name) as file:
                rows = self._text_rows(file, kind or self._guess_format(file, source), source, name)
                yield from (self._decoded(row, file) for row in rows)

    def _text_rows(self, file: TextIO, kind: str, source: str, name: str) -> Iterator[Row]:
        if kind == "jsonl":
            return read_json_lines(file, self.columns)
        if kind in ("csv", "tsv"):
            delimiters = self.delimiter or ("\t" if kind == "tsv" else DELIMITERS)
            return read_table(file, self.columns, delimiters, lambda words: self.notify(f"{name} {words}"))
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
        head = first_bytes(path, SAMPLE_BYTES)
        encoding = encoding_of(head, name, self.notify, self.encoding, trust_unicode=self.is_side_file)
        return path.open(encoding=encoding, errors="surrogateescape")

    def _decoded(self, row: Row, file: TextIO) -> Row:
        return row if self.encoding else with_earlier_decodings(row, file.encoding)

    def _refuse_columns(self, kind: str) -> None:
        if self.columns != Columns() or self.delimiter:
            options = "--text-column, --id-column, --keep, --delimiter and --expected COLUMN"
            raise InputError(f"{kind} has no columns, so {options} do not apply")

    def _folder_rows(self, folder: Path) -> Iterator[Row]:
        if self.format not in (None, "text"):
            raise InputError(f"each file of a folder is one document, so --format {self.format} does not apply")
        tables = []
        for path in files_in(folder, self.skip):
            if inner_suffix(path) in _FORMAT_OF_SUFFIX and inner_suffix(path) != ".json":
                tables.append(path)
            yield self._file_row(path, folder)
        if tables and not self.format:
            others = f" It is the first of {len(tables)} tables." * (len(tables) > 1)
            self.notify(
                f"{tables[0]} is one document, like any file in a folder.{others} For a record from each of its rows, "
                "give the file itself as INPUT."
            )

    def _file_row(self, path: Path, folder: Path) -> Row:
        name = os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")
        try:
            if not path.is_file():
                raise InputError("it is not a regular file" if path.exists() else "there is no such file")
            quiet = replace(self, notify=lambda _: None)
            row = document_row(path, name, self.encoding, lambda: quiet._whole_text(path, name))
            return row or self._whole_text(path, name)
        except (InputError, OSError, UnicodeError) as error:
            return Row(name, name, problem=_reason(error))

    def _whole_text(self, path: Path, name: str) -> Row:
        with self._open(path, name) as file:
            return _checked(self._decoded(_text_row(name, file.read()), file))


def _text_row(name: str, text: str) -> Row:
    return Row(name, name, text, problem=None if text.strip() else "it is empty")


def _checked(row: Row) -> Row:
    if not row.is_decoded():
        return replace(row, text="", problem="it holds bytes or escapes that are not valid text; see --encoding")
    return row


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
