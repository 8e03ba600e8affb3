"""One sitting of review: the records in the order in which they come up, and what can be done with each."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from structgen.client import exact_json
from structgen.client.batch.review.checking import Problem, as_entered, as_stored, converted, problems
from structgen.client.batch.review.labels import label_lines
from structgen.client.batch.write.output import OutputFile
from structgen.client.errors import InputError
from structgen.client.files.contents import Page
from structgen.client.files.reading import file_at, page_image

# The output is written anew after a pause in the verdicts. That holds up the page, so a long one waits for longer.
_LEAST_PAUSE_S, _PAUSE_S_PER_RECORD = 1.0, 0.005


class Desk:
    """The least sure records first, or those of an audit. A record is known by its position in that order, from 0."""

    def __init__(self, output: OutputFile, name: str, audit: int | None, notify: Callable[[str], None]) -> None:
        self._output, self._journal = output, output.journal
        self._name, self._audit, self._notify = name, audit, notify
        schema = self._journal.schema()
        assert schema is not None
        self._schema = schema
        self._numbers = self._journal.audit(audit) if audit else self._journal.least_sure_first()
        if not self._numbers:
            raise InputError(f"{name} holds no records of documents yet")
        self._judged = self._journal.verdicts.numbers()
        self._pause_s = _LEAST_PAUSE_S + _PAUSE_S_PER_RECORD * self._journal.reached()
        self._write_at: float | None = None

    def __len__(self) -> int:
        return len(self._numbers)

    def job(self) -> dict[str, Any]:
        """What the page needs once. Here and in `record`, data is JSON text, which the page reads with every digit."""
        return {"name": Path(self._name).name, "schema": self._schema.text, "is_audit": bool(self._audit)}

    def progress(self, after: int = -1) -> dict[str, Any]:
        """How many records have a verdict, and the next without one: after a position, else from the top."""
        left = [position for position, number in enumerate(self._numbers) if number not in self._judged]
        first = left[0] if left else None
        return {
            "total": len(self),
            "judged": len(self) - len(left),
            "unbroken": len(self) if first is None else first,
            "next": next((position for position in left if position > after), first),
        }

    def record(self, position: int) -> dict[str, Any]:
        row, record, verdict = self._journal.judged_row(self._numbers[position])
        shown = record.under(verdict)
        value = as_entered(self._schema, shown.value)
        return {
            "id": row.id if isinstance(row.id, str) else exact_json.dumps(row.id),
            "text": row.text,
            "has_image": row.image is not None,
            "pages": [{"number": number, "attachment": attachment} for number, attachment in row.pages],
            "value": None if shown.error and shown.value is None else exact_json.dumps(value),
            "fields": shown.fields,
            "error": shown.error,
            "reviewed": shown.reviewed,
            "model_value": exact_json.dumps(record.value),
        }

    def image(self, position: int) -> Path:
        row = self._journal.judged_row(self._numbers[position])[0]
        if row.image is None or not Path(row.image).is_file():
            raise InputError(f"the image is no longer at {row.image}" if row.image else "this document has no image")
        return Path(row.image)

    def page(self, position: int, index: int) -> bytes:
        """One of a record's `pages`, as a JPEG file."""
        row = self._journal.judged_row(self._numbers[position])[0]
        if not (row.file and 0 <= index < len(row.pages)):
            raise InputError("this document has no such page")
        if not self._journal.is_unchanged(self._numbers[position]):
            raise InputError(f"{row.file} has been changed or moved since it was read")
        number, attachment = row.pages[index]
        return page_image(file_at(row.file), Page(number, attachment=attachment))

    def meaning(self, position: int, path: Sequence[str | int], quote: str) -> Any:
        """The value that a quote from a document gives a field."""
        row = self._journal.judged_row(self._numbers[position])[0]
        return converted(self._schema, path, quote, self._journal.choices().get("locale"), row.text)

    def judge(self, position: int, value: Any) -> list[Problem]:
        """Store a record as the right one, or else return how it breaks the schema."""
        number = self._numbers[position]
        record = self._journal.judged_row(number)[1]
        is_same = exact_json.identity(value) == exact_json.identity(as_entered(self._schema, record.value))
        if is_same and record.error is None:
            value = record.value  # It passed when it was made, and a class may write what its schema would not read.
        elif found := problems(self._schema, value):
            return found
        else:
            value = as_stored(self._schema, value)
        self._will_change()
        self._journal.verdicts.save(number, value, "audit" if self._audit else "confidence")
        self._judged.add(number)
        return []

    def undo(self, position: int) -> None:
        self._will_change()
        self._journal.verdicts.undo(self._numbers[position])
        self._judged.discard(self._numbers[position])

    def labels(self) -> bytes:
        return b"".join(label_lines(self._journal, self._notify))

    def _will_change(self) -> None:
        self._output.fall_behind()
        self._write_at = time.monotonic() + self._pause_s

    def write_if_idle(self) -> None:
        if self._write_at is not None and time.monotonic() >= self._write_at:
            self._write_at = None
            try:
                self._output.catch_up(self._notify)
            except OSError as error:  # A spreadsheet may hold the file. The verdicts are safe, so the review goes on.
                self._notify(f"Cannot write {self._name} for now: {error}")
