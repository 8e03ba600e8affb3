"""Reading JSON Lines, or one JSON array saved in their place."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from structgen.client import exact_json
from structgen.client.batch.read.rows import Columns, Row, is_filler
from structgen.client.errors import InputError

_RECORDS_SAMPLED = 1000  # The keys of this many records tell which columns the file has.


def read_json_lines(file: TextIO, wanted: Columns) -> Iterator[Row]:
    """A row for each line that is not blank. A line holds an object, or just the text as a JSON string."""
    names = _names(record for _, record in islice(_records(file), _RECORDS_SAMPLED))
    columns = wanted.locate(names) if names else wanted
    for place, record in _records(file):
        if isinstance(record, str):
            record = {columns.text: record}
        if isinstance(record, Exception):
            yield Row(place, problem=f"not JSON: {record}")
        elif not isinstance(record, dict):
            yield Row(place, problem=f"not a JSON object but {json.dumps(record)[:40]}")
        else:
            try:
                yield columns.row(place, record)
            except InputError as error:
                yield Row(place, problem=str(error))


def _names(records: Iterator[Any]) -> list[str]:
    """The keys in use."""
    keys = chain.from_iterable(record for record in records if isinstance(record, dict))
    return list(dict.fromkeys(keys))


def _records(file: TextIO) -> Iterator[tuple[str, Any]]:
    """Each record with its place, from the top of the file. One that does not parse is an exception."""
    file.seek(0)
    lines = ((number, line) for number, line in enumerate(file, 1) if not is_filler(line))
    head = list(islice(lines, 2))
    if head and _opens_one_value(head):
        file.seek(0)
        try:
            whole = exact_json.loads("".join("\n" if is_filler(line) else line for line in file))
        except (ValueError, RecursionError) as error:
            raise InputError(f"it is neither one JSON value a line nor one JSON array: {error}") from None
        items = whole if isinstance(whole, list) else [whole]
        yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
    else:
        yield from ((f"line {number}", _parse(line)) for number, line in chain(head, lines))


def _opens_one_value(head: list[tuple[int, str]]) -> bool:
    """Whether the first lines are those of an array or an indented object, and not just a bad first row."""
    first = head[0][1].strip()
    if len(head) == 1 or first == "[":
        return first.startswith("[")
    spans_lines = first == "{" or (first.startswith("[{") and isinstance(_parse(first), Exception))
    return spans_lines and not (first == "{" and isinstance(_parse(head[1][1]), dict))


def _parse(line: str) -> Any:
    try:
        # Files that were joined keep their byte-order marks, and people leave raw tabs in strings.
        return exact_json.loads(line.lstrip("\ufeff").rstrip("\n"), strict=False)
    except json.JSONDecodeError as error:
        return ValueError(f"{error.msg.removesuffix(' at')} at column {error.colno}")
    except (ValueError, RecursionError) as error:
        return error
