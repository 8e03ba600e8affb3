"""Reading a Parquet file, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from structgen.client.batch.read.cells import plain_cell
from structgen.client.batch.read.rows import Columns, Row
from structgen.client.errors import InputError
from structgen.client.extras import needing

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20  # Without a buffer, a row group's whole column is read at once.


def read_parquet(path: Path, wanted: Columns) -> Iterator[Row]:
    """A row for each of the file's. Columns that were not asked for are not read."""
    with needing("reading Parquet"):
        import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            columns = wanted.locate(file.schema_arrow.names)
            batches = file.iter_batches(_BATCH_ROWS, columns=columns.names(), use_threads=False)
            records = chain.from_iterable(batch.to_pylist(maps_as_pydicts="strict") for batch in batches)
            for number, record in enumerate(records, 1):
                yield columns.row(f"row {number}", plain_cell(record))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"it cannot be read as Parquet: {error}") from None
