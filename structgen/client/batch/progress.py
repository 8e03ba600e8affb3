"""A job's progress bar."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tqdm import tqdm

from structgen.client.batch.journal import Entry
from structgen.client.batch.read.rows import Row
from structgen.client.extract.parts import OnProgress

# Only the ratios between documents matter, since the bar measures its own speed.
_BYTES_A_TOKEN = 4
_RECORD_TOKENS = 100  # What a document costs however short it is.
_IMAGE_TOKENS = 1000
_FILE_BYTES_A_BYTE = 4
_MOST_FILE_BYTES = 1_000_000  # A larger file is mostly pictures.
_SLOW_S = 60  # A document that has run for longer is named.
_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"


def estimated_tokens(row: Row) -> int:
    """The work that a row is, reckoned without a tokenizer."""
    size = len(row.text.encode(errors="replace"))
    if row.file_bytes:  # Its text is not known until its turn.
        size = min(row.file_bytes // _FILE_BYTES_A_BYTE, _MOST_FILE_BYTES)
    return _RECORD_TOKENS + size // _BYTES_A_TOKEN + _IMAGE_TOKENS * bool(row.image)


@dataclass(frozen=True)
class Workload:
    """How much is left for the model."""

    documents: int = 0
    tokens: int = 0  # Estimated.

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Workload:
        documents = tokens = 0
        for entry in entries:
            documents, tokens = documents + 1, tokens + estimated_tokens(entry.row)
        return cls(documents, tokens)


class Progress:
    """Counts the tokens that have been read, chunk by chunk, and takes the time that is left from them."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.documents = self.tokens = 0
        self._began: dict[int, float] = {}  # By the number of each row that is being read, the oldest first.

    @contextmanager
    def reading(self, entry: Entry) -> Iterator[OnProgress]:
        """Follow one document. Unless an error leaves the block, it counts as done after it."""
        size, counted = estimated_tokens(entry.row), 0

        def reach(share: float) -> None:
            nonlocal counted
            gain = max(0, int(share * size) - counted)  # A record that is asked for again starts from nothing.
            counted += gain
            self.tokens += gain

        self._began[entry.number] = time.monotonic()
        try:
            yield reach
        finally:
            del self._began[entry.number]
        reach(1)
        self.documents += 1

    async def show(self) -> None:
        """Draw the bar until cancelled. A log file gets a line now and then."""
        interval_s = 0.2 if sys.stderr.isatty() else 30
        with tqdm(total=self.workload.tokens, desc=self._words(), bar_format=_FORMAT, smoothing=0) as bar:
            while True:
                try:
                    await asyncio.sleep(interval_s)
                finally:
                    bar.n = self.tokens
                    bar.set_description_str(self._words(), refresh=False)
                bar.refresh()

    def _words(self) -> str:
        words = f"{self.documents}/{self.workload.documents} documents"
        number, began = next(iter(self._began.items()), (0, time.monotonic()))
        if (age_s := time.monotonic() - began) > _SLOW_S:
            words += f", no. {number} running for {tqdm.format_interval(age_s)}"
        return words
