"""Running an extraction over the rows of an input, from wherever an earlier run stopped."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile
from typing import Any

import httpx

from structgen.client import exact_json
from structgen.client.async_client import cancel_all
from structgen.client.batch.choices import Choices, ModelName
from structgen.client.batch.job_client import Access, JobClient
from structgen.client.batch.journal import Entry, failed_record, text_digest
from structgen.client.batch.progress import Progress, Workload
from structgen.client.batch.read.rows import Row
from structgen.client.batch.records import Record
from structgen.client.batch.summary import Summary, Trust
from structgen.client.batch.write.output import OutputFile
from structgen.client.batch.write.texts import TextsFile
from structgen.client.errors import (
    AuthenticationError,
    ClientError,
    ForeignServerError,
    InputError,
    InvalidOutputError,
    NoRoomError,
    RequestError,
    ServerError,
    TruncatedError,
    UnreachableError,
)
from structgen.client.extract.examples import Examples
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.result import ChunkError, Result
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.tuned import check_fit
from structgen.client.extras import NotInstalledError
from structgen.client.files.workers import TransientError
from structgen.client.seen import seen_digest
from structgen.tuning import Tuning

# After this many documents in a row got no answer, or an error of the server's own, the server counts as gone.
_MOST_OUTAGES = 16


class Job:
    """One input, schema and output. Call `load`, `plan`, `begin`, `run` if there is a `workload`, and `finish`."""

    def __init__(self, output: OutputFile, schema: Any, options: ExtractOptions, notify: Callable[[str], None]) -> None:
        self.total = self.reused = 0
        self.workload = Workload()
        self._output = output
        self._journal = output.journal
        self._schema = schema
        self._options = options
        self._notify = notify
        self._limit = 0  # The number of the last row that this run is to deal with.
        self._written = 0  # That of the last one which it has given to the output.
        self._reached = 0  # That of the last one which it has dealt with, in whatever order.
        self._outages = 0
        described = Schema(schema)
        spelling = Spelling(described)
        for notice in Examples(options.get("examples", ()), options.get("shots"), described, spelling).notices:
            notify(notice)
        self._seen = {seen_digest(text) for text, _ in options.get("examples", ())}
        prompt = Prompt(spelling.schema, options.get("instructions", ""), demonstrates=True)
        self._wording = text_digest(json.dumps(prompt.messages("")))

    def follow(self, tuning: Tuning) -> None:
        """Call before `plan` if the model is a tuned one. The rows that it learnt from prove nothing about it."""
        has_own_prompt = bool(self._options.get("instructions", "").strip() or self._options.get("examples"))
        check_fit(tuning, Schema(self._schema), has_own_prompt=has_own_prompt)
        self._seen.update(tuning.trained_on)
        self._wording = text_digest(json.dumps(tuning.prompt))

    def load(self, rows: Iterable[Row], *, update: bool) -> None:
        """Read the whole input, so that its faults show before any work is done."""
        self.total, as_read_before = self._journal.load(rows, keeps_readings=not update and self._output.goes_on())
        if as_read_before:
            self._notify(
                f"{as_read_before} of the stored records came from another reading of their file, such as an earlier "
                "release made. They are kept; pass --update to extract them again."
            )
        if self._output.is_table() and (twins := self._journal.twin_ids())[0]:
            count, example = twins
            self._notify(
                f'The ids {example} and "{example}" are two rows of the input, but look alike in a table'
                + f" (it has {count} such pairs)" * (count > 1)
                + ". Change one, or write JSON Lines, which tells them apart."
            )

    def plan(self, model: ModelName, *, update: bool, limit: int | None = None) -> None:
        """Take over what earlier runs did, or refuse to. With a `limit`, only so many first rows are work."""
        self._output.claim(Choices(self._schema, self._options, model))
        outdated, example = self._journal.outdated()
        if outdated and not update:
            raise InputError(
                f"the input has changed: {outdated} of the documents already extracted were edited or removed "
                f"(one has id {example}); pass --update to redo or drop just those, or --overwrite to start again"
            )
        limits = json.dumps(self._options.get("sampling_params"))
        if has_new_limits := self._journal.setting("limits") != limits:
            self._journal.forget_steered()
        if update or has_new_limits:
            self._journal.forget("failed")
            self._journal.set("limits", limits)
        self._journal.adopt_input(Schema(self._schema))
        self._tell_of_verdicts()
        self.reused = self.total - self._journal.plan()
        self._limit = limit or self.total
        self.workload = Workload.of(self.documents())
        # The user's choices are known to be the same, so a prompt that differs was reworded by a release.
        if self.reused and self._journal.setting("wording") != self._wording:
            self._notify(
                "This job was begun by a release of structgen that worded the prompt differently. Its records are "
                "kept, and any further ones get the new prompt; pass --overwrite to extract them all alike."
            )
        if self.workload.documents:
            self._journal.set("wording", self._wording)

    def _tell_of_verdicts(self) -> None:
        edited, unfit = self._journal.verdicts.set_aside()
        for count, cause in ((edited, "the document was edited or removed"), (unfit, "the schema refuses the value")):
            if count:
                self._notify(f"{count} reviewed record{'s' * (count != 1)} set aside, since {cause}.")

    def pending(self, after: int = 0) -> Iterator[Entry]:
        """The rows that `plan` left to this run, bad ones too, from after a number."""
        return takewhile(lambda entry: entry.number <= self._limit, self._journal.pending(after))

    def documents(self) -> Iterator[Entry]:
        """The rows that are left for the model."""
        return (entry for entry in self.pending() if not entry.row.problem)

    def client(self, access: Access) -> JobClient:
        return JobClient(access, self._schema, self._options, self._notify)

    def texts_file(self, name: str) -> TextsFile:
        return TextsFile(name, self._journal)

    def begin(self) -> None:
        """Make the output hold what is stored."""
        self._output.begin(self._records(), self._notify)

    async def run(self, client: JobClient) -> None:
        """Extract what is left. Raises where every further document would fail too."""
        progress = Progress(self.workload)
        bar = asyncio.create_task(progress.show())
        try:
            await client.read_all(self.documents(), progress, self._keep)
        finally:
            await cancel_all([bar])

    def _keep(self, entry: Entry, result: Result) -> None:
        """Store a result. It waits in the journal, not in memory, until all before it have been written."""
        if result.error and spoils_the_job(result.error):
            raise result.error
        self._journal.save(entry, self._record(entry.row, result), _status(entry.row, result.error))
        self._reached = max(self._reached, entry.number)
        self._output.append(self._unwritten())
        if not entry.is_retry:  # Rows that always fail must not bar the way to new ones.
            self._outages = self._outages + 1 if isinstance(result.error, UnreachableError | ServerError) else 0
            if result.error and self._outages >= _MOST_OUTAGES:
                raise result.error

    def _unwritten(self, *, past_gaps: bool = False) -> Iterator[Record]:
        """The records that the output lacks, in order: up to the first that is missing, or else all that there are."""
        for entry in self.pending(self._written):
            record = failed_record(entry.row) if entry.row.problem else self._journal.shown(entry.number)
            if record is None and not (past_gaps and entry.number < self._reached):
                return
            self._written, self._reached = entry.number, max(self._reached, entry.number)
            if record:
                yield record

    def _record(self, row: Row, result: Result) -> Record:
        error = result.error
        if isinstance(error, TruncatedError) and error.partial:
            result = error.partial
        cut_texts = [cause.text for cause in _causes(error) if isinstance(cause, TruncatedError)]
        return Record(
            row.id,
            self._data(result),
            result.fields,
            f"{row.place}: {error}" if error else None,
            cut_text="\n".join(cut_texts) or None,
            steered=result.steered,
        )

    def _data(self, result: Result) -> Any:
        """A class's validators may have changed the value. Without one the text is the value, with every digit."""
        is_plain = (isinstance(self._schema, Mapping) or result.partial) and result.text
        return exact_json.loads(result.text) if is_plain else plain_data(result.value)

    def finish(self, trust: Trust) -> Summary:
        """Leave the output in order, whether the run came to its end or not."""
        self._output.append(self._unwritten(past_gaps=True))
        summary = Summary(self._journal.judged(self._reached), Schema(self._schema), trust, self._seen)
        self._output.flag_below(summary.threshold)
        self._output.finish(self._records())
        return summary

    def count_steered(self) -> int:
        """How many of the output's records were closed early, and have not been reviewed since."""
        return sum(record.steered for record in self._records()) if self._journal.has_steered() else 0

    def _records(self) -> Iterator[Record]:
        return (record.under(verdict) for _, record, verdict in self._journal.judged(self._reached))


def spoils_the_job(error: ClientError) -> bool:
    """Whether the fault lies in what all requests share: the key, address, adapter, schema or prompt."""
    is_gone = isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout | TimeoutError)
    if isinstance(error, NoRoomError | AuthenticationError | ForeignServerError) or is_gone:
        return True
    if not isinstance(error, RequestError):
        return False
    is_schema = error.kind is not None  # Without it, the schema compiled and failed on this document alone.
    return is_schema or error.param == "lora_path"


def _causes(error: ClientError | None) -> Iterable[ClientError | None]:
    return error.failures.values() if isinstance(error, ChunkError) else [error]


def _status(row: Row, error: ClientError | None) -> str:
    """A bad output is final, as greedy decoding repeats itself, and so is a bad file. All else may pass."""
    if error is None:
        return "done"
    final = (TruncatedError, InvalidOutputError, *([InputError] if row.file else []))
    passing = (TransientError, NotInstalledError)
    is_final = all(isinstance(cause, final) and not isinstance(cause, passing) for cause in _causes(error))
    return "failed" if is_final else "retry"
