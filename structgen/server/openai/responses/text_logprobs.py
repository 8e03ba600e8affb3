"""The logprobs of a message's own tokens, without those of the thinking, the calls and the markup around them."""

from collections import deque
from typing import Any

from structgen.engine.thinking.markers import Thinking
from structgen.engine.wire.lazy import LazyList
from structgen.server.openai.logprobs import chat_logprobs

Row = tuple[LazyList, int]  # An event's logprobs, and a token's place among them


class TextLogprobs:
    """Tokens come before the text that is read from them, so they wait until a piece of it is found in their bytes."""

    def __init__(self, thinking: Thinking | None) -> None:
        self._thinking = thinking
        self._written = bytearray()
        self._cursor = 0  # Where the last piece ended
        self._waiting: deque[tuple[int, int, Row]] = deque()  # With the start and end of each token's bytes

    def add(self, meta: dict[str, Any]) -> None:
        """Take the tokens of a native event."""
        entries = chat_logprobs(meta)["content"]
        for index, (_, _, token) in enumerate(meta.get("output_token_logprobs", ())):
            self._waiting.append((len(self._written), len(self._written) + len(token), (entries, index)))
            self._written += token

    def take(self, text: str) -> list[Row]:
        """The tokens that spell the next piece of the output, which may be markup."""
        self._pass_thinking()
        piece = text.encode()
        start = max(self._written.find(piece, self._cursor), self._cursor)  # Bytes that are no UTF-8 are not found.
        self._cursor = min(start + len(piece), len(self._written))
        rows = []
        while self._waiting and self._waiting[0][0] < self._cursor:
            _, end, row = self._waiting.popleft()
            if end > start:
                rows.append(row)
        return rows

    def _pass_thinking(self) -> None:
        thinking, self._thinking = self._thinking, None
        if thinking and (thinking.begun or self._written.lstrip().startswith(thinking.opener.encode())):
            thought, closer, _ = self._written.partition(thinking.closer.encode())
            self._cursor = len(thought) + len(closer) if closer else 0
        lead = thinking.lead.encode() if thinking else b""
        if lead and self._written.startswith(lead[: lead.rfind(b"<")], self._cursor):
            last = lead[lead.rfind(b"<") :]
            self._cursor = self._written.find(last, self._cursor) + len(last)


def listed(rows: list[Row]) -> LazyList:
    """The entries of some rows, which are made only as they are written out."""
    return LazyList(rows, _entry, rows[0][0].item_weight if rows else 1)


def _entry(row: Row) -> dict[str, Any]:
    entries, index = row
    return entries[index]
