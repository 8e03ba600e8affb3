"""Writing a typed table as Parquet."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from structgen.client.batch.write.columns import DECIMAL_DIGITS, ColumnType, settled, text_of

_GROUP_ROWS, _GROUP_CHARACTERS = 8192, 2**22  # A row group is held in memory, so it ends at either.


def write_parquet(
    file: BinaryIO, titles: Sequence[str], types: Sequence[ColumnType], rows: Iterable[list[Any]]
) -> None:
    import pyarrow.parquet

    groups = _groups(settled(rows, types))
    group = next(groups, None)
    schema = pyarrow.schema(zip(map(text_of, titles), map(_arrow_type, types), strict=True))
    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        while group:
            columns = [[column.typed(row[index]) for row in group] for index, column in enumerate(types)]
            writer.write_table(pyarrow.table(columns, schema=schema))
            group = next(groups, None)


def _groups(rows: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
    group, characters = [], 0
    for row in rows:
        group.append(row)
        characters += len(str(row))
        if len(group) == _GROUP_ROWS or characters > _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group


def _arrow_type(column: ColumnType) -> Any:
    import pyarrow

    if column.kind == "list" and column.item:
        return pyarrow.list_(_arrow_type(column.item))
    if column.kind == "object":
        return pyarrow.struct((name, _arrow_type(member)) for name, member in column.members.items())
    if column.kind == "decimal":
        return pyarrow.decimal128(DECIMAL_DIGITS, column.decimals)
    if column.kind == "date-time":
        return pyarrow.timestamp("us", tz="UTC" if column.has_zone else None)
    aliases = {"boolean": "bool", "integer": "int64", "number": "double", "date": "date32", "time": "time64[us]"}
    return pyarrow.type_for_alias(aliases.get(str(column.kind), "string"))
