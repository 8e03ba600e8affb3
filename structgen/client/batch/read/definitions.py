"""Loading the schema, the worked examples and the labels that a command line names."""

from __future__ import annotations

import importlib
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from structgen.client import exact_json
from structgen.client.batch.read.reading import Reader
from structgen.client.batch.read.rows import Columns, Row, parse_record
from structgen.client.encodings import decode
from structgen.client.errors import InputError

RECORD_COLUMNS = ("value", "expected", "output")
_FAULTS_SHOWN = 5


def load_schema(name: str, notify: Callable[[str], None] = warnings.warn) -> Any:
    """The dict in a JSON file, or what `module:Class` or `file.py:Class` names."""
    module, _, attribute = name.rpartition(":")
    if module and not Path(name).exists() and attribute.replace(".", "_").isidentifier():
        return _import(module, attribute)
    try:
        schema = json.loads(decode(Path(name).read_bytes(), name, notify, remedy="save it as UTF-8"))
    except OSError as error:
        raise InputError(f"--schema {name}: {error.strerror}; name a JSON file or module:Class") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"--schema {name} is not JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"--schema {name} must hold a JSON object")
    return schema


def _import(module: str, attribute: str) -> Any:
    folder, module_name = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
    sys.path.insert(0, str(folder.resolve()))  # As `python -m` does; a console script's path lacks it.
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module_name))
    except Exception as error:  # The module is the user's, and may raise anything.
        raise InputError(f"--schema {module}:{attribute}: {type(error).__name__}: {error}") from None


def labelled_rows(
    source: str,
    texts: Sequence[str],
    records: Sequence[str],
    notify: Callable[[str], None],
    encoding: str | None = None,
    delimiter: str | None = None,
    *,
    is_side_file: bool = False,
) -> list[Row]:
    """The rows of a file, under the first names for the text's and the record's column that it has."""
    errors = []
    for text in texts:
        for record in records:
            notices: list[str] = []
            # A labelled row needs no id, so its text stands in for one.
            columns = Columns(text, id=text, expected=record)
            reader = Reader(columns, notices.append, encoding=encoding, delimiter=delimiter, is_side_file=is_side_file)
            try:
                rows = list(reader.rows(source))
            except InputError as error:
                errors.append(error)
                continue
            for notice in notices:
                notify(notice)
            return rows
    if not is_side_file:  # The command's flags for columns are then about this file.
        raise errors[0]
    cause, is_column, _ = str(errors[0]).partition("; name the right one")
    raise InputError(cause + '; each example needs a "text" and a "value"' * bool(is_column))


def record_of(row: Row) -> Any:
    """A labelled row's record, with plain floats. Raises ValueError with the cause."""
    if row.problem or row.expected is None:
        raise ValueError(row.problem or "it has no value")
    return json.loads(exact_json.dumps(parse_record(row.expected)))


def load_examples(
    source: str, columns: Columns, notify: Callable[[str], None], encoding: str | None = None
) -> list[tuple[str, Any]]:
    """The (text, record) pairs of a file that has the input's columns, or "text" and one of RECORD_COLUMNS."""
    try:
        records = [*RECORD_COLUMNS, *filter(None, [columns.expected])]
        texts = list(dict.fromkeys(("text", columns.text)))
        rows = labelled_rows(source, texts, records, notify, encoding, is_side_file=True)
    except InputError as error:
        raise InputError(f"--examples {error}") from None
    examples, faults = [], []
    for row in rows:
        try:
            examples.append((row.text, record_of(row)))
        except ValueError as error:
            faults.append(f"{row.place}: {error}")
    if faults:
        more = len(faults) - _FAULTS_SHOWN
        lines = [*faults[:_FAULTS_SHOWN], *([f"... and {more} more"] if more > 0 else [])]
        raise InputError(f"--examples {source}: " + "\n  ".join(lines))
    if not examples:
        raise InputError(f"--examples {source} holds no examples")
    return examples
