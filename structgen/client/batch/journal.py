"""A job's progress, in an SQLite file beside its output.

The journal is the truth and the output a view of it, so a torn or missing last line costs nothing. A run's rows go
into a temporary table, which keeps memory level and means that the input is read once. If the job accepts them, they
become its `documents`, so that it can be reviewed without its input.
"""

from __future__ import annotations

import hashlib
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from structgen.client import exact_json
from structgen.client.batch import damage, verdicts
from structgen.client.batch.read.rows import Row
from structgen.client.batch.records import Record, Verdict
from structgen.client.extract.schemas import Schema

VERSION = 4  # Of the tables below, those of the verdicts and the names in `settings`.

_TABLES = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS results (
    id TEXT PRIMARY KEY,     -- as JSON
    digest TEXT NOT NULL,    -- SHA-256 of the document
    status TEXT NOT NULL,    -- 'done'; 'failed': it would fail again; 'retry': it may not
    record TEXT NOT NULL     -- JSON: a checksum, then the fields of a Record but its id, verdict and kept cells
);
CREATE TABLE IF NOT EXISTS documents (
    number INTEGER PRIMARY KEY,  -- the place in the input, from 1
    id TEXT UNIQUE,
    digest TEXT,
    row TEXT NOT NULL            -- JSON: the fields of a Row that have a value
);
CREATE INDEX IF NOT EXISTS documents_by_digest ON documents (digest);
CREATE TABLE IF NOT EXISTS conversions (
    digest TEXT PRIMARY KEY,     -- of a document that is a file to convert
    conversion TEXT NOT NULL     -- JSON: the text and pages that its row lacks
);
{verdicts.TABLES}
COMMIT;
CREATE TEMP TABLE inputs (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, digest TEXT, pending INTEGER NOT NULL DEFAULT 1,
    is_retry INTEGER NOT NULL DEFAULT 0, row TEXT NOT NULL
);
"""
_FORMAT_1_CHOICES = "name IN ('schema', 'prompt', 'model')"
_STALE = "NOT EXISTS (SELECT 1 FROM inputs WHERE inputs.id = results.id AND inputs.digest = results.digest)"
_STEERED = "json_extract(record, '$.steered')"
_JUDGED = f"""
SELECT number, row, record, value
FROM {verdicts.CONVERTED} LEFT JOIN results USING (id, digest) LEFT JOIN {verdicts.IN_FORCE} USING (id, digest)
"""


@dataclass(frozen=True)
class Entry:
    """A row with its number in the input, from 1."""

    number: int
    row: Row
    is_retry: bool  # It failed in an earlier run.


class Journal:
    """A job's documents, results and verdicts. Only one process can have a journal open, and one thread use it."""

    def __init__(self, path: Path | None) -> None:
        """Open or create a journal. With no path it is temporary. Raises UnreadableStateError."""
        self._db = sqlite3.connect(path or "", isolation_level=None, timeout=0, check_same_thread=False)
        self.verdicts = verdicts.Verdicts(self._db)
        try:
            with damage.blaming_damage(path):
                self._set_up()
        except BaseException:
            self._db.close()
            raise

    def _set_up(self) -> None:
        self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
        if (version := self._value("PRAGMA user_version")) > VERSION:
            raise damage.UnreadableStateError(f"has format {version}, which needs a newer structgen, or is damaged")
        damage.check_pages(self._db)
        self._db.executescript(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; {_TABLES}")
        damage.check_content(self._db, _TABLES)

    def close(self) -> None:
        self._db.close()

    def setting(self, name: str) -> str | None:
        return self._value("SELECT value FROM settings WHERE name = ?", name)

    def set(self, name: str, value: str) -> None:
        self._db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))

    def choices(self) -> dict[str, Any]:
        """The user's choices for the job, by name. Format 1 has "prompt", a digest, in place of the options."""
        if stored := self.setting("choices"):
            return json.loads(stored)
        return dict(self._db.execute(f"SELECT name, value FROM settings WHERE {_FORMAT_1_CHOICES}"))

    def set_choices(self, choices: Mapping[str, Any]) -> None:
        """Store them in today's format. A kill leaves the journal wholly in the format before, or wholly in this."""
        with self._db:
            self._db.execute("BEGIN")
            self._db.execute(f"DELETE FROM settings WHERE {_FORMAT_1_CHOICES}")
            self.set("choices", json.dumps(choices))
            self._db.execute(f"PRAGMA user_version = {VERSION}")

    def has_results(self) -> bool:
        """Whether any document was read with success, so that there is something to lose."""
        return bool(self._value("SELECT 1 FROM results WHERE status = 'done'"))

    def forget(self, status: str | None = None) -> None:
        """Drop the results with a status, or all."""
        self._db.execute("DELETE FROM results WHERE status = coalesce(?, status)", (status,))

    def has_steered(self) -> bool:
        return bool(self._value(f"SELECT 1 FROM results WHERE {_STEERED}"))

    def forget_steered(self) -> None:
        """Drop the results that were closed early to fit the token limit."""
        self._db.execute(f"DELETE FROM results WHERE {_STEERED}")

    def load(self, rows: Iterable[Row], *, keeps_readings: bool) -> tuple[int, int]:
        """Take in the input. If no row has an id, their numbers serve.

        With `keeps_readings`, a row that was extracted as an earlier release read it stays so. Returns how many rows
        there are, and how many are of that kind.
        """
        number, has_ids, as_read_before = 0, False, 0
        with self._db:
            self._db.execute("BEGIN")
            for number, row in enumerate(rows, 1):
                if keeps_readings and (reading := self._extracted_reading(number, row)):
                    row, as_read_before = replace(reading, expected=row.expected, kept=row.kept), as_read_before + 1
                has_ids = has_ids or row.id is not None
                self._add(number, row)
            if not has_ids:
                self._db.execute("UPDATE inputs SET id = number, row = json_set(row, '$.id', number)")
        return number, as_read_before

    def _extracted_reading(self, number: int, row: Row) -> Row | None:
        def is_done(reading: Row) -> bool:
            key = json.dumps(number if reading.id is None else reading.id)
            return self._value("SELECT digest FROM results WHERE id = ? AND status = 'done'", key) == _digest(reading)

        return None if not row.earlier or is_done(row) else next(filter(is_done, row.earlier), None)

    def _add(self, number: int, row: Row) -> None:
        key = None if row.id is None else json.dumps(row.id)
        if key and (first := self._value("SELECT json_extract(row, '$.place') FROM inputs WHERE id = ?", key)):
            key, row = None, replace(row, text="", problem=f"the id {key} is already that of {first}; see --id-column")
        row = replace(row, image=row.image and str(Path(row.image).absolute()))  # Review may run in another folder.
        stored = {name: value for name, value in vars(row).items() if name != "earlier" and value not in (None, ())}
        self._db.execute(
            "INSERT INTO inputs (number, id, digest, row) VALUES (?, ?, ?, ?)",
            (number, key, _digest(row), json.dumps(stored)),
        )

    def twin_ids(self) -> tuple[int, str | None]:
        """How many of the input's ids are there both as a number and as a string, and one of them."""
        return self._db.execute(
            """SELECT count(*), min(id) FROM inputs WHERE '"' || id || '"' IN (SELECT id FROM inputs)"""
        ).fetchone()

    def kept_names(self) -> list[str]:
        """The columns that are carried into the output, as the input spells them."""
        row = self._value("SELECT row FROM documents WHERE json_type(row, '$.kept') = 'text' ORDER BY number LIMIT 1")
        return list(Row(**json.loads(row)).kept_cells()) if row else []

    def outdated(self) -> tuple[int, str | None]:
        """How many finished records are of documents that have since been edited or removed, and the id of one."""
        return self._db.execute(f"SELECT count(*), min(id) FROM results WHERE status = 'done' AND {_STALE}").fetchone()

    def adopt_input(self, schema: Schema) -> None:
        """Make this run's rows and schema those of the job. Rows that are stored already are not written again."""
        same = "SELECT 1 FROM inputs WHERE (number, digest, row) = (documents.number, documents.digest, documents.row)"
        with self._db:
            self._db.execute("BEGIN")
            self._db.execute(f"DELETE FROM documents WHERE NOT EXISTS ({same})")
            self._db.execute("INSERT OR IGNORE INTO documents SELECT number, id, digest, row FROM inputs")
            self.verdicts.follow_documents()
            if self.setting("json_schema") != (schema_text := json.dumps(schema.marked())):
                self.set("json_schema", schema_text)
                self.verdicts.check(schema)
            if self.setting("audit"):
                self.verdicts.draw_lots()

    def schema(self) -> Schema | None:
        """The job's schema, as `Schema.marked` gives it. None if no run of format 3 has stored it and the documents."""
        stored = self.setting("json_schema")
        return Schema(stored) if stored else None

    def plan(self) -> int:
        """Drop results that are outdated or worth another try, and return how many rows are left to do."""
        self._db.execute("UPDATE inputs SET is_retry = 1 WHERE id IN (SELECT id FROM results WHERE status = 'retry')")
        self._db.execute(f"DELETE FROM results WHERE status = 'retry' OR {_STALE}")
        self._db.execute("DELETE FROM conversions WHERE digest NOT IN (SELECT digest FROM inputs)")
        self._db.execute("UPDATE inputs SET pending = 0 WHERE id IN (SELECT id FROM results)")
        return self._value("SELECT count(*) FROM inputs WHERE pending")

    def pending(self, after: int = 0) -> Iterator[Entry]:
        """The rows that `plan` left to do, in order. No statement stays open between two of them."""
        query = "SELECT number, row, is_retry FROM inputs WHERE number > ? AND pending ORDER BY number LIMIT 1"
        number = after
        while found := self._db.execute(query, (number,)).fetchone():
            number = found[0]
            yield Entry(number, Row(**json.loads(found[1])), bool(found[2]))

    def save(self, entry: Entry, record: Record, status: str) -> None:
        """Keep a result. Once this returns, killing the process cannot lose it."""
        members = {name: value for name, value in vars(record).items() if name not in ("id", "reviewed", "kept")}
        digest = self._value("SELECT digest FROM inputs WHERE number = ?", entry.number)
        if entry.row.file and (entry.row.text or entry.row.pages):
            conversion = json.dumps({"text": entry.row.text, "pages": entry.row.pages})
            self._db.execute("INSERT OR REPLACE INTO conversions VALUES (?, ?)", (digest, conversion))
        content = damage.sealed(verdicts.storable(members), digest)
        self._db.execute(
            "INSERT INTO results SELECT id, digest, ?, ? FROM inputs WHERE number = ?", (status, content, entry.number)
        )

    def judged(self, bad_rows_through: int = 0) -> Iterator[tuple[Row, Record, Verdict | None]]:
        """The rows that have a result, in the input's order, and the bad rows up to a number.

        Each comes with the model's own record. `record.under(verdict)` is what the output shows.
        """
        audited = self.audited()
        for number, row_json, content, value in self._db.execute(f"{_JUDGED} ORDER BY number"):
            if content:
                yield _parsed(row_json, content, value, is_audit=number in audited)
            elif number <= bad_rows_through and (row := Row(**json.loads(row_json))).problem:
                yield row, failed_record(row), None

    def audited(self) -> Collection[int]:
        """The numbers of the rows whose verdicts are a random sample."""
        return self.verdicts.audited(int(self.setting("audit") or 0))

    def judged_row(self, number: int) -> tuple[Row, Record, Verdict | None]:
        """One row that has a result. Its verdict does not say whether it is part of an audit."""
        _, row_json, content, value = self._db.execute(f"{_JUDGED} WHERE number = ?", (number,)).fetchone()
        return _parsed(row_json, content, value, is_audit=False)

    def shown(self, number: int) -> Record | None:
        """A row's record as the output shows it, or None if it has no result."""
        _, row_json, content, value = self._db.execute(f"{_JUDGED} WHERE number = ?", (number,)).fetchone()
        return content and Record.under(*_parsed(row_json, content, value, is_audit=False)[1:])

    def is_unchanged(self, number: int) -> bool:
        """Whether a row's file still has the bytes that were read."""
        digest, row = self._db.execute("SELECT digest, row FROM documents WHERE number = ?", (number,)).fetchone()
        return digest == _digest(Row(**json.loads(row)))

    def least_sure_first(self) -> list[int]:
        """The numbers of the rows that have a result, with the failed ones first, and then the steered."""
        confidence = "SELECT min(json_extract(value, '$.confidence')) FROM json_each(record, '$.fields')"
        order = f"status = 'done', {_STEERED} IS NOT 1, ({confidence}), number"
        query = f"SELECT number FROM documents JOIN results USING (id, digest) ORDER BY {order}"
        return [number for (number,) in self._db.execute(query)]

    def reached(self) -> int:
        """The number of the last row before the first one that the model has yet to read."""
        is_left = "json_extract(row, '$.problem') IS NULL"
        left = f"SELECT min(number) - 1 FROM documents WHERE id NOT IN (SELECT id FROM results) AND {is_left}"
        return self._value(f"SELECT coalesce(({left}), max(number), 0) FROM documents")

    def audit(self, size: int) -> list[int]:
        """The numbers of a random sample's rows. The job's audit is the largest sample that was ever asked for."""
        self.verdicts.draw_lots()
        self.set("audit", str(max(size, int(self.setting("audit") or 0))))
        return self.verdicts.drawn(size)

    def _value(self, query: str, *parameters: Any) -> Any:
        found = self._db.execute(query, parameters).fetchone()
        return found and found[0]


def _parsed(row_json: str, content: str, value: str | None, *, is_audit: bool) -> tuple[Row, Record, Verdict | None]:
    row = Row(**json.loads(row_json))
    verdict = None if value is None else Verdict(exact_json.loads(value), is_audit)
    return row, Record(row.id, **exact_json.loads(damage.unsealed(content)), kept=row.kept_cells()), verdict


def failed_record(row: Row) -> Record:
    """The record of a bad row."""
    return Record(row.id, error=f"{row.place}: {row.problem}", kept=row.kept_cells())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def _digest(row: Row) -> str:
    try:
        if row.file:  # Marked, since the bytes of a web page may also be the text that was once read in its place.
            return f"converted {row.encoding or ''} {file_digest(Path(row.file))}"
        return file_digest(Path(row.image)) if row.image else text_digest(row.text)
    except OSError:
        return ""  # Reading it again fails that row, with the reason.
