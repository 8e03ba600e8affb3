"""The file of the texts that a job's offsets refer to."""

from __future__ import annotations

from pathlib import Path

from structgen.client.batch.journal import Journal, file_digest
from structgen.client.batch.write.formats import json_line
from structgen.client.errors import InputError


class TextsFile:
    """{"id", "text"} for each record. It replaces no file but an untouched one that the same job wrote."""

    def __init__(self, name: str, journal: Journal) -> None:
        self._path, self._journal = Path(name), journal
        self._setting = f"texts {self._path.resolve().as_uri()}"
        if self._path.suffix.lower() != ".jsonl":
            raise InputError(f"--save-text {name}: name a .jsonl file")
        is_own = self._path.is_file() and journal.setting(self._setting) in ("unfinished", file_digest(self._path))
        if self._path.exists() and not is_own:
            raise InputError(f"--save-text {name} exists, and is not as this job left it; delete it or name another")

    def write(self) -> None:
        self._journal.set(self._setting, "unfinished")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines(json_line({"id": row.id, "text": row.text}) for row, _, _ in self._journal.judged())
        except OSError as error:
            raise InputError(f"cannot write --save-text {self._path}: {error.strerror}") from None
        self._journal.set(self._setting, file_digest(self._path))
