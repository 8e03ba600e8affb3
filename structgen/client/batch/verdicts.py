"""The part of a job's journal that people fill: their verdicts, and the random draw of rows for an audit."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from structgen.client import exact_json
from structgen.client.batch.read.rows import Row
from structgen.client.batch.review.checking import fits
from structgen.client.extract.schemas import Schema

TABLES = """
CREATE TABLE IF NOT EXISTS verdicts (
    id TEXT NOT NULL,        -- as JSON
    digest TEXT NOT NULL,    -- of the document that was judged
    value TEXT NOT NULL,     -- JSON: the right record
    origin TEXT NOT NULL,    -- how the row came up: 'confidence' or 'audit'
    fits INTEGER NOT NULL,   -- 0 while the job's schema refuses the value
    PRIMARY KEY (id, digest)
);
CREATE TABLE IF NOT EXISTS draw (
    id TEXT PRIMARY KEY,
    lot INTEGER NOT NULL     -- random; an audit of N rows takes the N lowest
);
"""
# A verdict is only ever deleted by the person. One whose document or schema is gone waits for it to come back.
IN_FORCE = "(SELECT id, digest, value FROM verdicts WHERE fits)"
# The documents, with the text of each file that has been converted.
CONVERTED = """(
    SELECT number, id, digest, coalesce(json_patch(row, conversion), row) AS row
    FROM documents LEFT JOIN conversions USING (digest)
)"""


class Verdicts:
    """The verdicts on a journal's documents, which are known here by their numbers in the input."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def save(self, number: int, value: Any, origin: str) -> None:
        """Keep a verdict. Once this returns, killing the process cannot lose it."""
        self._db.execute(
            "INSERT OR REPLACE INTO verdicts SELECT id, digest, ?, ?, 1 FROM documents WHERE number = ?",
            (storable(value), origin, number),
        )

    def undo(self, number: int) -> None:
        self._db.execute(
            "DELETE FROM verdicts WHERE (id, digest) IN (SELECT id, digest FROM documents WHERE number = ?)", (number,)
        )

    def numbers(self) -> set[int]:
        """The documents that have a verdict."""
        return {number for (number,) in self._db.execute(_judged("number"))}

    def labels(self) -> Iterator[tuple[int, Row, Any]]:
        """Each judged row with its number and its right record, in the input's order."""
        for number, row, value in self._db.execute(_judged("number, row, value")):
            yield number, Row(**json.loads(row)), exact_json.loads(value)

    def follow_documents(self) -> None:
        """Move a verdict to its document's new id, since ids that are row numbers change when a row is put in."""
        has_none = "(id, digest) NOT IN (SELECT id, digest FROM verdicts)"
        is_astray = "NOT EXISTS (SELECT 1 FROM documents WHERE (id, digest) = (verdicts.id, verdicts.digest))"
        for key, digest in self._db.execute(f"SELECT id, digest FROM verdicts WHERE {is_astray}").fetchall():
            query = (
                f"SELECT id FROM documents WHERE digest = nullif(?, '') AND id NOT NULL AND {has_none} ORDER BY number"
            )
            if found := self._db.execute(query, (digest,)).fetchone():
                self._db.execute("UPDATE verdicts SET id = ? WHERE id = ? AND digest = ?", (*found, key, digest))

    def check(self, schema: Schema) -> None:
        """Set aside the verdicts that a new schema refuses, and take back those that it allows."""
        marked = Schema(schema.marked())
        for rowid, value in self._db.execute("SELECT rowid, value FROM verdicts").fetchall():
            is_allowed = fits(marked, exact_json.loads(value))
            self._db.execute("UPDATE verdicts SET fits = ? WHERE rowid = ?", (is_allowed, rowid))

    def set_aside(self) -> tuple[int, int]:
        """How many rows have a verdict only on an earlier text of theirs, and how many one that breaks the schema."""
        edited = "SELECT count(DISTINCT id) FROM verdicts WHERE id NOT IN (SELECT id FROM current)"
        return self._db.execute(
            "WITH current AS (SELECT id, fits FROM verdicts JOIN documents USING (id, digest)) "
            f"SELECT ({edited}), (SELECT count(*) FROM current WHERE NOT fits)"
        ).fetchone()

    def awaited(self) -> int:
        """How many documents cannot be judged or drawn yet, since the model has still to read them."""
        is_left = "id NOT IN (SELECT id FROM results) AND json_extract(row, '$.problem') IS NULL"
        return self._db.execute(f"SELECT count(*) FROM documents WHERE {is_left}").fetchone()[0]

    def draw_lots(self) -> None:
        """Give a lot to each row that has none. A row added later is thus as likely to be drawn as any other."""
        self._db.execute("INSERT OR IGNORE INTO draw SELECT id, random() FROM documents WHERE id NOT NULL")

    def drawn(self, size: int) -> list[int]:
        """A uniform sample of the rows that have a record, in random order. A larger one begins with the same rows."""
        query = "SELECT number FROM draw JOIN documents USING (id) JOIN results USING (id, digest) ORDER BY lot LIMIT ?"
        return [number for (number,) in self._db.execute(query, (size,))]

    def audited(self, size: int) -> set[int]:
        """The sample up to its first row without a verdict. People skip the hard ones, so what follows is biased."""
        return set(takewhile(self.numbers().__contains__, self.drawn(size)))


def storable(value: Any) -> str:
    """A value as JSON for SQLite, which takes no half of a surrogate pair."""
    return exact_json.dumps(value).encode(errors="backslashreplace").decode()


def _judged(columns: str) -> str:
    return f"SELECT {columns} FROM {IN_FORCE} JOIN {CONVERTED} USING (id, digest) ORDER BY number"
