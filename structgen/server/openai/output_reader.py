"""One choice's native events as the pieces of a message, with every call's arguments in JSON."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from structgen.engine.verdict.finding import Question
from structgen.engine.wire.sizes import by_size
from structgen.host.pacing import paced
from structgen.server.backend import Backend
from structgen.server.openai.envelope import Event
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.pieces import Piece
from structgen_grammars.schema.styles.near_json import json_text
from structgen_grammars.schema.styles.reading import likeliest_reading
from structgen_grammars.schema.styles.table import STYLES


async def with_pieces(reply: Any, grammar: OutputGrammar, backend: Backend, source: str | None) -> Any:
    """A native reply, a list of them or a stream of events, with each choice read by a reader of its own."""
    readers: dict[int, OutputReader] = defaultdict(lambda: OutputReader(grammar, backend, source))

    async def follow(events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            yield await readers[event.get("index", 0)].read(event)

    if isinstance(reply, list):
        return [await readers[index].read(one) async for index, one in paced(enumerate(reply))]
    return await readers[0].read(reply) if isinstance(reply, dict) else follow(reply)


class OutputReader:
    """Streamed or not, the text passes through the same readers, so the deltas add up to the message."""

    def __init__(self, grammar: OutputGrammar, backend: Backend, source: str | None) -> None:
        self._thinking = grammar.readers.for_thinking()
        self._calls = grammar.readers.for_calls()
        self._tools, self._backend, self._source = grammar.tools, backend, source
        self._function = ""
        self._is_in_doubt = False

    async def read(self, event: Event) -> Event:
        """The event with its "pieces". It is not valid if some arguments could not be read so as to fit their tool."""
        pieces = await by_size(event["output_ids"], self._pieces, event)
        for index, piece in enumerate(pieces):
            if piece.kind == "call":
                self._function = piece.text
            elif piece.kind == "styled":
                pieces[index] = Piece("arguments", await self._as_json(piece.text))
        meta = event["meta_info"]
        if self._is_in_doubt and "valid" in meta:
            meta = {**meta, "valid": False}
        return {**event, "meta_info": meta, "pieces": pieces}

    def _pieces(self, event: Event) -> list[Piece]:
        is_last = event["meta_info"]["finish_reason"] is not None
        thought, answer = self._thinking.push(event["text"]) if self._thinking else ("", event["text"])
        if self._thinking and is_last:
            last_thought, last_answer = self._thinking.flush()
            thought, answer = thought + last_thought, answer + last_answer
        pieces = [Piece("reasoning_content", thought)]
        if self._calls is None:
            pieces.append(Piece("content", answer))
        else:
            pieces += self._calls.push(answer) + (self._calls.flush() if is_last else [])
        return [piece for piece in pieces if piece.text or piece.kind == "styled"]

    async def _as_json(self, text: str) -> str:
        """Where the markup does not say whether `42` is a number or a string, the function's schema does."""
        assert self._tools
        style = self._tools.syntax.style
        likeliest, is_only = await by_size(text, _likeliest_json, text, style)
        if likeliest is None or is_only:
            self._is_in_doubt |= likeliest is None
            return likeliest or ""
        schema = next(one.schema for one in self._tools.functions if one.name == self._function)
        question = Question(await by_size(schema, json.dumps, schema), text, self._source, style=style)
        finding = await self._backend.examine(question)
        self._is_in_doubt |= not finding.valid
        return finding.as_json or likeliest


def _likeliest_json(text: str, style: str) -> tuple[str | None, bool]:
    """None if it is nested too deeply to be read, or has an integer that is too long."""
    try:
        value, is_only = likeliest_reading(text, STYLES[style])
        return json_text(value), is_only
    except (ValueError, RecursionError):
        return None, False
