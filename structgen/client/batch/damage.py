"""Finding damage in a journal when it is opened, before any work is built on it.

SQLite checks its own structure and not what the rows hold, so a stored record also carries a checksum.
"""

from __future__ import annotations

import json
import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from structgen.client.batch.read.rows import Row
from structgen.client.batch.records import Record

_SEAL = '{"crc": "%08x", '
_SEAL_LENGTH = len(_SEAL % 0)
_JSON_SETTINGS = "SELECT value FROM settings WHERE name IN ('choices', 'json_schema', 'threshold', 'audit')"
# These are faults of the disk or of another process, and the file may be sound.
_OUTSIDE_CAUSES = ("SQLITE_BUSY", "SQLITE_CANTOPEN", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_PERM", "SQLITE_READONLY_")


class UnreadableStateError(Exception):
    """A journal cannot be used. The message follows the file's name."""


def sealed(content: str, digest: str) -> str:
    """A record's JSON with one more member: the checksum of the others, and of its document's digest."""
    return _SEAL % zlib.crc32((digest + content[1:]).encode()) + content[1:]


def unsealed(content: str) -> str:
    """The JSON that was sealed. That of a record from before format 4 never was."""
    return "{" + content[_SEAL_LENGTH:] if content.startswith('{"crc"') else content


@contextmanager
def blaming_damage(path: Path | None) -> Iterator[None]:
    """Turn whatever reading a damaged file can raise into an UnreadableStateError."""
    try:
        yield
    except (sqlite3.DatabaseError, ValueError, TypeError, LookupError, AttributeError, MemoryError) as error:
        is_outside = getattr(error, "sqlite_errorname", "").startswith(_OUTSIDE_CAUSES)
        if is_outside or path is None or not os.access(path, os.W_OK):
            raise
        raise UnreadableStateError(f"is damaged ({str(error)[:100]})") from None


def check_pages(db: sqlite3.Connection) -> None:
    """Raise if the file is not a sound database."""
    (finding,) = db.execute("PRAGMA integrity_check(1)").fetchone()
    if finding != "ok":
        raise ValueError(finding.splitlines()[-1])


def check_content(db: sqlite3.Connection, tables: str) -> None:
    """Raise unless the tables are those that a script makes, and all that they hold can be read."""
    with closing(sqlite3.connect(":memory:")) as fresh:
        fresh.executescript(tables)
        if _columns(db) != _columns(fresh):
            raise ValueError("its tables are not those of a job")
    for key, digest, content in db.execute("SELECT id, digest, record FROM results"):
        if (inner := unsealed(content)) != content and sealed(inner, digest) != content:
            raise ValueError(f"the record of id {key} does not match its checksum")
        for report in Record(json.loads(key), **json.loads(inner)).fields:
            _ = report["pointer"], report["span"], report["confidence"]
    for (row,) in db.execute("SELECT row FROM documents"):
        Row(**json.loads(row))
    for (conversion,) in db.execute("SELECT conversion FROM conversions"):
        Row("", **json.loads(conversion))
    for (value,) in db.execute(f"SELECT value FROM verdicts UNION ALL {_JSON_SETTINGS}"):
        json.loads(value)
    for table in ("settings", "verdicts", "draw"):
        db.execute(f"SELECT * FROM {table}").fetchall()  # Text that is not UTF-8 fails here.
    db.execute("DELETE FROM draw WHERE 0")  # One byte of the header can forbid all writing.


def _columns(db: sqlite3.Connection) -> list[tuple[object, ...]]:
    query = "SELECT t.name, c.* FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table' ORDER BY 1, 2"
    return db.execute(query).fetchall()
