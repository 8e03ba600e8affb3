"""What a job would take: its documents and tokens, and the time of a small sample."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from structgen.client.batch.job import Job, spoils_the_job
from structgen.client.batch.job_client import JobClient
from structgen.client.batch.journal import Entry
from structgen.client.batch.progress import Progress, Workload, estimated_tokens
from structgen.client.errors import InputError
from structgen.client.extract.pages import gaps
from structgen.client.extract.result import Result
from structgen.client.files.contents import Page

_MOST_COUNTED = 200  # Documents that the model's tokenizer sees, and of each so many characters.
_MOST_CHARS = 20_000
_MOST_CONVERTED = 20
_LONGEST_SAMPLE_S = 60.0


async def dry_run(job: Job, client: JobClient) -> list[str]:
    """The lines of a report on the work that a planned job has left."""
    await client.prepare()
    return [*await _tokens(job, client), *await _files(job, client), *await _timing(job, client)]


def _spread(job: Job, size: int) -> Iterator[Entry]:
    """Up to `size` of the documents, at even steps through the input."""
    total = job.workload.documents
    chosen = {(2 * n + 1) * total // (2 * size) for n in range(size)}
    return (entry for index, entry in enumerate(islice(job.documents(), max(chosen) + 1)) if index in chosen)


async def _tokens(job: Job, client: JobClient) -> list[str]:
    """The tokenizer's count for a sample, scaled by the size of the rest."""
    if all(entry.row.file for entry in job.documents()):
        return []
    texts = (entry.row.text[:_MOST_CHARS] for entry in _spread(job, _MOST_COUNTED))
    template, counted, counted_bytes = await client.count_tokens(""), 0, 0
    for text in filter(None, texts):
        counted += await client.count_tokens(text) - template
        counted_bytes += len(text.encode(errors="replace"))
    total = longest = images = 0
    for entry in job.documents():
        size = len(entry.row.text.encode(errors="replace"))
        total, longest, images = total + size, max(longest, size), images + bool(entry.row.image)
    total, longest = (round(size * counted / max(counted_bytes, 1)) for size in (total, longest))
    line = f"Their texts hold about {total:,} tokens, the longest about {longest:,}."
    return [line + f" {images:,} of them are images, whose tokens are not counted." * bool(images)]


async def _files(job: Job, client: JobClient) -> list[str]:
    """What a sample of the files to convert holds, scaled by their number."""
    total = sum(bool(entry.row.file) for entry in job.documents())
    if not total:
        return []
    rows = (entry.row for entry in job.documents() if entry.row.file)
    template, tokens, scans, sampled = await client.count_tokens(""), 0.0, 0, 0
    for row in islice(rows, 0, None, -(-total // _MOST_CONVERTED)):
        sampled += 1
        with suppress(InputError):  # The timed sample tells of such files.
            document = await client.document(row)
            scans += sum(isinstance(gap, Page) for gap in gaps(document).values())
            text = document.text.strip()
            if start := text[:_MOST_CHARS]:
                tokens += (await client.count_tokens(start) - template) * len(text) / len(start)
    holding = f"about {tokens * total / sampled:,.0f} tokens and {scans * total / sampled:,.0f} scanned pages"
    return [f"Files to convert: {total:,}. Judged by {sampled} of them, they hold {holding}."]


async def _timing(job: Job, client: JobClient) -> list[str]:
    """One document for each lane, so that the server is as busy as the job will keep it."""
    concurrency = client.access.concurrency
    sample = list(_spread(job, concurrency))
    progress, failures = Progress(Workload.of(sample)), []
    failed_tokens = 0

    def note(entry: Entry, result: Result) -> None:
        nonlocal failed_tokens
        if result.error and spoils_the_job(result.error):
            raise result.error
        if result.error:
            failures.append(f"{entry.row.place}: {result.error}")
            failed_tokens += estimated_tokens(entry.row)

    began = time.monotonic()
    with suppress(TimeoutError):
        async with asyncio.timeout(_LONGEST_SAMPLE_S):
            await client.read_all(iter(sample), progress, note)
    took_s = time.monotonic() - began
    ending = "took" if progress.documents == len(sample) else "was stopped, unfinished, after"
    lines = [f"A sample of {len(sample)} {ending} {took_s:.1f} s at --concurrency {concurrency}."]
    if progress.tokens > failed_tokens:
        whole_s = took_s * job.workload.tokens / progress.tokens
        lines.append(f"At that speed the job takes about {_duration(whole_s)}.")
    return lines + [f"{len(failures)} of the sample failed, such as {first}" for first in failures[:1]]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 2 * 3600 else f"{seconds / 3600:,.1f} hours"
