"""The output file, and the rules that keep two jobs out of one."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from structgen.client.batch.choices import Choices
from structgen.client.batch.error_bound import FLAG_ALL
from structgen.client.batch.journal import Journal, file_digest
from structgen.client.batch.records import Record
from structgen.client.batch.state_file import beside, open_copy, open_state, unused_name
from structgen.client.batch.write.formats import Format, JsonLines, TypedTable, format_for
from structgen.client.errors import InputError

_START_AGAIN = "pass --overwrite to start again, or choose another output"


def own_files(output: str) -> list[Path]:
    """The files that a job with this output writes."""
    path = Path(output).resolve()
    named = [beside(path, suffix) for suffix in ("", ".state", ".state-wal", ".state-journal", ".tmp")]
    kept = re.compile(re.escape(path.name) + r"\.(edited\d*|state\.damaged\d*(-wal)?)")
    return [*named, *(other for other in path.parent.glob("*") if kept.fullmatch(other.name))]


class OutputFile:
    """Where records go. A regular file has a journal beside it; a pipe or a device does not, and cannot resume."""

    def __init__(self, name: str, output_format: Format, *, overwrite: bool, is_dry_run: bool = False) -> None:
        """For a dry run the journal is a copy, and nothing is touched so long as `begin` is not called."""
        self.notices: list[str] = []
        self._scratch = TemporaryDirectory(prefix="structgen-") if is_dry_run else None
        self._name = name
        self._format = output_format
        self._overwrite = overwrite
        self._file: BinaryIO | None = None
        path = Path(name)
        if path.is_dir():
            raise InputError(f"{name} is a folder; name a file for the output")
        is_stream = name in ("-", "/dev/stdout") or (path.exists() and not path.is_file())
        self._path = None if is_stream else path.resolve()
        # A stream cannot be rewritten, so its records wait until their flags and their columns' types are known.
        self._holds_back = is_stream and (output_format.threshold == FLAG_ALL or isinstance(output_format, TypedTable))
        self.journal = self._open_journal(self._path) if self._path else Journal(None)

    @classmethod
    def of_job(cls, name: str) -> OutputFile:
        """The output of an earlier run, to be written as that run wrote it."""
        if not Path(name).is_file():
            raise InputError(f"there is no file {name}; name what `structgen extract` was given as -o")
        if not beside(Path(name).resolve(), ".state").is_file():
            raise InputError(f"{name} has no .state file beside it; name what `structgen extract` was given as -o")
        output = cls(name, JsonLines(None), overwrite=False)
        if (schema := output.journal.schema()) is None:
            output.close()
            raise InputError(
                f"the state of {name} does not hold the documents yet. Run the same `structgen extract` command once "
                "more: it stores them, and asks the model nothing that it has answered."
            )
        output._format = format_for(name, schema, json.loads(output.journal.setting("threshold") or "null"))
        return output

    def _open_journal(self, path: Path) -> Journal:
        state = beside(path, ".state")
        if not state.exists():
            self._refuse_unknown(path)
        may_replace = self._overwrite or not path.exists()
        if self._scratch:
            return open_copy(state, Path(self._scratch.name), may_replace=may_replace)
        return open_state(state, may_replace=may_replace, notify=self.notices.append)

    def _refuse_unknown(self, path: Path) -> None:
        if path.exists() and path.stat().st_size and not self._overwrite:
            raise InputError(f"{self._name} exists, and without its .state file it cannot be continued; {_START_AGAIN}")

    def goes_on(self) -> bool:
        """Whether the stored results count. An output that was deleted starts afresh."""
        return not self._overwrite and self._path is not None and self._path.exists()

    def is_table(self) -> bool:
        return not isinstance(self._format, JsonLines)

    def claim(self, choices: Choices) -> None:
        """Refuse an output that holds another job's records."""
        if self._path and not self.journal.choices():
            self._refuse_unknown(self._path)
        if not self.goes_on():
            self.journal.forget()
        if difference := choices.difference(self.journal):
            if self.journal.has_results():
                raise InputError(f"{self._name} holds the results of another {difference}; {_START_AGAIN}")
            self.journal.forget()
        self.journal.set_choices(choices.values)

    def begin(self, records: Iterable[Record], notify: Callable[[str], None]) -> None:
        """Make the output hold the records so far, and open it for more."""
        if self._path is None:
            self._file = sys.stdout.buffer if self._name in ("-", "/dev/stdout") else open(self._name, "wb")  # noqa: SIM115
            if not self._holds_back:
                self._write_whole(self._file, [])
            return
        self._keep_edits(self._path, notify)
        self.journal.set("output", "")
        self._rewrite(self._path, records)
        self._file = self._path.open("ab")

    def append(self, records: Iterable[Record]) -> None:
        """Add the records that come next. They are taken even if they must wait for `finish`."""
        if self._holds_back or isinstance(self._format, TypedTable):
            deque(records, maxlen=0)
            return
        assert self._file is not None
        self._file.writelines(_encoded(self._format.line(record)) for record in records)
        self._file.flush()

    def flag_below(self, threshold: float | None) -> None:
        """Set the threshold that the output is finished with. It is None only if the format was made with none."""
        self._format.threshold = threshold

    def finish(self, records: Iterable[Record]) -> None:
        """Put the output in the input's order."""
        if self._path:
            self._rewrite(self._path, records)
            self.journal.set("output", file_digest(self._path))
            self.journal.set("is_behind", "")
        elif self._holds_back and self._file:
            self._write_whole(self._file, records)

    def fall_behind(self) -> None:
        """Note that a verdict is about to change, so that `catch_up` has work to do, even after a kill."""
        self.journal.set("is_behind", "yes")

    def catch_up(self, notify: Callable[[str], None]) -> None:
        """Write the output anew if it does not show every verdict."""
        if self._path and self.journal.setting("is_behind"):
            self._keep_edits(self._path, notify)
            self.finish(record.under(verdict) for _, record, verdict in self.journal.judged(self.journal.reached()))

    def close(self) -> None:
        if self._file and self._file is not sys.stdout.buffer:
            with suppress(OSError):  # Only after a failed write, which has been reported.
                self._file.close()
        self.journal.close()
        if self._scratch:
            self._scratch.cleanup()

    def _write_whole(self, file: BinaryIO, records: Iterable[Record]) -> None:
        self._format.kept = self.journal.kept_names()
        has_verdicts = bool(self.journal.verdicts.numbers())
        if isinstance(self._format, TypedTable):
            self._format.write(file, records, has_verdicts=has_verdicts)
        else:
            file.write(_encoded(self._format.start(has_verdicts=has_verdicts)))
            file.writelines(_encoded(self._format.line(record)) for record in records)
        file.flush()

    def _rewrite(self, path: Path, records: Iterable[Record]) -> None:
        self.journal.set("threshold", json.dumps(self._format.threshold))  # So that a review keeps the flags.
        scratch = beside(path, ".tmp")
        try:
            with scratch.open("wb") as file:
                if path.exists():
                    shutil.copymode(path, scratch)
                self._write_whole(file, records)
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)

    def _keep_edits(self, path: Path, notify: Callable[[str], None]) -> None:
        """Someone may have corrected a finished output by hand, and that work must outlive the rewrite."""
        written = self.journal.setting("output")
        if written and not self._overwrite and path.exists() and file_digest(path) != written:
            copy = shutil.copy2(path, unused_name(path, ".edited"))
            notify(f"{self._name} was changed after it was written; that version is kept as {Path(copy).name}.")


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
