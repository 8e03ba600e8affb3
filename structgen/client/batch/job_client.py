"""The async client as a job runs it: results come as they end, within a time limit, and only from the job's model."""

from __future__ import annotations

import asyncio
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from structgen.client.async_client import AsyncClient, cancel_all
from structgen.client.batch.choices import ModelName
from structgen.client.batch.journal import Entry
from structgen.client.batch.progress import Progress
from structgen.client.batch.read.rows import Row
from structgen.client.errors import (
    ClientError,
    InputError,
    OtherModelError,
    OutOfTimeError,
    ServerError,
    UnreachableError,
)
from structgen.client.extract.documents import Document, FileDocument
from structgen.client.extract.extraction import ExtractOptions
from structgen.client.extract.result import Result
from structgen.client.files.contents import FileLimits
from structgen.client.files.reading import file_at
from structgen.client.http.side_by_side import Lanes
from structgen.client.http.steps import emitting, on_a_thread

_LONGEST_CHECK_S = 30.0


@dataclass(frozen=True)
class Access:
    """How a job reaches its model."""

    target: Any  # A URL or an engine.
    api_key: str | None
    model: ModelName
    concurrency: int
    timeout_s: float | None  # For one document.


class JobClient(AsyncClient):
    """Reads the documents of one job."""

    def __init__(self, access: Access, schema: Any, options: ExtractOptions, notify: Callable[[str], None]) -> None:
        super().__init__(access.target, api_key=access.api_key)
        self.access = access
        self._notify = notify
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # The job has given the notices.
            self._job_extraction = self._extraction(schema, options)
        self._lora_path = options.get("lora_path")
        self._checking = asyncio.Lock()
        self._checks_begun = 0
        self._objection: ClientError | None = None

    async def prepare(self) -> None:
        """Ask what the first document would have to."""
        await self._finish(emitting(self._job_extraction.prepare()))

    async def count_tokens(self, text: str) -> int:
        """The length of a message that holds this text alone."""
        return await self._finish(emitting(self._api.count_tokens([{"role": "user", "content": text}])))

    async def document(self, row: Row) -> Document:
        """What the model is given for a row. It is awaited outside the row's lane, ahead of its turn."""
        if not row.file:
            return Document(row.text, [row.image] if row.image else [])
        limits = FileLimits(seconds=self.access.timeout_s or FileLimits.seconds)
        file = replace(file_at(row.file, row.encoding, limits), name=row.place)
        return await self._finish(emitting(on_a_thread(lambda: FileDocument.of(file))))

    async def read_all(
        self, entries: Iterator[Entry], progress: Progress, keep: Callable[[Entry, Result], None]
    ) -> None:
        """Give `keep` each entry's result as soon as there is one. If it raises, the others are aborted."""
        lanes = Lanes(self.access.concurrency).expect(progress.workload.documents)
        turn = asyncio.Semaphore(lanes.size)

        async def work() -> None:
            for entry in entries:
                try:
                    document = await self.document(entry.row)
                except InputError as error:
                    lanes.expect(-1)
                    with progress.reading(entry):
                        keep(entry, Result(error=error))
                    continue
                async with turn:
                    with progress.reading(entry) as on_progress:
                        result = await self._in_time(self._job_extraction.attempt(document, lanes, on_progress))
                if not isinstance(result.error, UnreachableError | OutOfTimeError) or result.value is not None:
                    await self._check_model()
                keep(self._converted(entry, document), result)

        # More than there are lanes, so that none is idle while a result is checked or a document is made ready.
        workers = [asyncio.create_task(work()) for _ in range(2 * lanes.size)]
        try:
            await asyncio.gather(*workers)
        finally:
            await cancel_all(workers)

    def _converted(self, entry: Entry, document: Document) -> Entry:
        """An entry with what its file gave, for the journal."""
        if not isinstance(document, FileDocument):
            return entry
        for notice in document.contents.notices:
            self._notify(notice)
        pages = [(page.number, page.attachment) for page in document.contents.pages]
        return replace(entry, row=replace(entry.row, text=document.text, pages=pages))

    async def _in_time(self, flow: Any) -> Result:
        try:
            async with asyncio.timeout(self.access.timeout_s):
                return await self._finish(emitting(flow))
        except TimeoutError:
            return Result(error=OutOfTimeError(f"not finished within --timeout ({self.access.timeout_s:g} s)"))

    async def _check_model(self) -> None:
        """Raise unless a check that began after this call finds the job's model. Calls that wait share one.

        A server can be replaced between two requests without any of them failing, so every result is checked.
        """
        if not isinstance(self.access.target, str):
            return
        begun = self._checks_begun
        async with self._checking:
            if self._checks_begun == begun and not self._objection:
                self._checks_begun += 1
                self._objection = await self._objection_to_model()
        if self._objection:
            raise self._objection

    async def _objection_to_model(self) -> ClientError | None:
        try:
            async with asyncio.timeout(_LONGEST_CHECK_S):
                info = await self._finish(emitting(self._api.current_model_info()))
            served = ModelName.served(info, self._lora_path)
        except (UnreachableError, ServerError, TimeoutError):
            return None  # Nothing has taken the server's place, so its last results are good.
        except ClientError as error:
            return error
        if served == self.access.model:
            return None
        return OtherModelError(
            f"the server now has the model {served}, and this job began with {self.access.model}. Nothing of the "
            "new one was stored. Serve the first again to go on, or pass --overwrite to start again"
        )
