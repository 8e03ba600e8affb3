"""Running an extraction over the rows of an input, from wherever an earlier run stopped."""

from __future__ import annotations

import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import aclosing
from typing import Any

import httpx
from tqdm import tqdm

from structgen.client import exact_json
from structgen.client.async_client import AsyncClient
from structgen.client.batch.choices import Choices
from structgen.client.batch.journal import Entry, failed_record, text_digest
from structgen.client.batch.read.rows import Row
from structgen.client.batch.records import Record
from structgen.client.batch.summary import Summary, Trust
from structgen.client.batch.write.output import OutputFile
from structgen.client.errors import (
    AuthenticationError,
    ClientError,
    InputError,
    InvalidOutputError,
    NoRoomError,
    RequestError,
    ServerError,
    TruncatedError,
    UnreachableError,
)
from structgen.client.extract.documents import Document
from structgen.client.extract.examples import Examples
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.prompt import Prompt
from structgen.client.extract.result import ChunkError, Result
from structgen.client.extract.schemas import Schema, plain_data
from structgen.client.extract.spelling import Spelling
from structgen.client.extract.tuned import check_fit
from structgen.client.seen import seen_digest
from structgen.tuning import Tuning

# After this many documents in a row got no answer, or an error of the server's own, the server counts as gone.
_MOST_OUTAGES = 16


class Job:
    """One input, schema and output. Call `load`, `plan`, `run` if anything is left to do, and `finish`."""

    def __init__(self, output: OutputFile, schema: Any, options: ExtractOptions, notify: Callable[[str], None]) -> None:
        self.total = self.reused = 0
        self._output = output
        self._journal = output.journal
        self._schema = schema
        self._options = options
        self._notify = notify
        self._reached = 0  # The number of the last row that this run has dealt with.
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

    def load(self, rows: Iterable[Row]) -> None:
        """Read the whole input, so that its faults show before any work is done."""
        self.total = self._journal.load(rows)

    def plan(self, model: str, *, update: bool) -> bool:
        """Take over what earlier runs did, or refuse to. Returns whether any document is left for the model."""
        self._output.claim(Choices(self._schema, self._options, model))
        outdated, example = self._journal.outdated()
        if outdated and not update:
            raise InputError(
                f"the input has changed: {outdated} of the documents already extracted were edited or removed "
                f"(one has id {example}); pass --update to redo or drop just those, or --overwrite to start again"
            )
        limits = json.dumps(self._options.get("sampling_params"))
        if update or self._journal.setting("limits") != limits:
            self._journal.forget("failed")
            self._journal.set("limits", limits)
        self._journal.adopt_input(Schema(self._schema))
        self._tell_of_verdicts()
        self.reused = self.total - self._journal.plan()
        self._output.begin(self._records(), self._notify)
        has_work = any(not entry.row.problem for entry in self._journal.pending())
        # The user's choices are known to be the same, so a prompt that differs was reworded by a release.
        if self.reused and self._journal.setting("wording") != self._wording:
            self._notify(
                "This job was begun by a release of structgen that worded the prompt differently. Its records are "
                "kept, and any further ones get the new prompt; pass --overwrite to extract them all alike."
            )
        if has_work:
            self._journal.set("wording", self._wording)
        return has_work

    def _tell_of_verdicts(self) -> None:
        edited, unfit = self._journal.verdicts.set_aside()
        for count, cause in ((edited, "the document was edited or removed"), (unfit, "the schema refuses the value")):
            if count:
                self._notify(f"{count} reviewed record{'s' * (count != 1)} set aside, since {cause}.")

    async def run(self, client: AsyncClient, concurrency: int) -> None:
        """Extract what is left. Raises where every further document would fail too."""
        documents = (_document(entry.row) for entry in self._journal.pending() if not entry.row.problem)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The notices have been given.
            results = client.extract_many(documents, self._schema, concurrency=concurrency, **self._options)
        outages = 0
        interval_s = 0.1 if sys.stderr.isatty() else 30  # A log file gets a line now and then.
        with tqdm(total=self.total, initial=self.reused, unit="doc", mininterval=interval_s, smoothing=0.05) as bar:
            async with aclosing(results):
                for entry in self._journal.pending():
                    result = None if entry.row.problem else await anext(results)
                    self._keep(entry, result)
                    bar.update()
                    if result and not entry.is_retry:  # Rows that always fail must not bar the way to new ones.
                        outages = outages + 1 if isinstance(result.error, UnreachableError | ServerError) else 0
                        if result.error and outages == _MOST_OUTAGES:
                            raise result.error

    def _keep(self, entry: Entry, result: Result | None) -> None:
        if result is None:
            record = failed_record(entry.row)
        elif result.error and _spoils_the_job(result.error):
            raise result.error
        else:
            error = f"{entry.row.place}: {result.error}" if result.error else None
            record = Record(entry.row.id, self._data(result), result.fields, error)
            self._journal.save(entry, record, _status(result.error))
            record = record.under(self._journal.judged_row(entry.number)[2])  # It may be from before --overwrite.
        self._reached = entry.number
        self._output.append(record)

    def _data(self, result: Result) -> Any:
        """A class's validators may have changed the value. Without one the text is the value, with every digit."""
        is_plain = isinstance(self._schema, Mapping) and result.text
        return exact_json.loads(result.text) if is_plain else plain_data(result.value)

    def finish(self, trust: Trust) -> Summary:
        """Leave the output in order, whether the run came to its end or not."""
        for entry in self._journal.pending():
            if entry.number > self._reached:
                if not entry.row.problem:
                    break
                self._keep(entry, None)
        summary = Summary(self._journal.judged(self._reached), Schema(self._schema), trust, self._seen)
        self._output.flag_below(summary.threshold)
        self._output.finish(self._records())
        return summary

    def _records(self) -> Iterator[Record]:
        return (record.under(verdict) for _, record, verdict in self._journal.judged(self._reached))


def _document(row: Row) -> Document:
    return Document(row.text, [row.image] if row.image else [])


def _spoils_the_job(error: ClientError) -> bool:
    """Whether the fault lies in what all requests share: the key, the address, the schema or the prompt."""
    if isinstance(error, NoRoomError) or isinstance(error.__cause__, httpx.ConnectError | httpx.ConnectTimeout):
        return True
    if not isinstance(error, RequestError):
        return False
    is_schema = error.kind is not None  # Without it, the schema compiled and failed on this document alone.
    return is_schema or isinstance(error, AuthenticationError) or error.status in (404, 405, 501)


def _status(error: ClientError | None) -> str:
    """Greedy decoding repeats itself, so a bad output is final. All else may pass, and is cheap to try again."""
    if error is None:
        return "done"
    causes = error.failures.values() if isinstance(error, ChunkError) else [error]
    return "failed" if all(isinstance(cause, TruncatedError | InvalidOutputError) for cause in causes) else "retry"
