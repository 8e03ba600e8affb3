"""One response: the pieces of a message in, its events and its final object out."""

import time
from collections.abc import Iterator
from typing import Any

from structgen.engine.errors import EngineError
from structgen.server.openai.chat_choice import new_call_id
from structgen.server.openai.envelope import Event, ending, usage
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.pieces import Piece
from structgen.server.openai.responses.items import CallItem, MessageItem, OutputItem, ReasoningItem
from structgen.server.openai.responses.request import ENCRYPTED_REASONING, ResponsesRequest
from structgen.server.openai.responses.text_logprobs import TextLogprobs

_ECHOED = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "top_logprobs", "truncation")


class ResponseWriter:
    """Streamed or not, the text makes the same events, so the last event's response is the unstreamed reply."""

    def __init__(
        self, request: ResponsesRequest, fields: dict[str, Any], grammar: OutputGrammar, *, with_logprobs: bool
    ) -> None:
        """`fields` are those of the response that the request alone does not give, such as its id."""
        self._fields = {**_echo(request), **fields}
        self._as_summary = bool(request.reasoning.summary or request.reasoning.generate_summary)
        self._encrypted = ENCRYPTED_REASONING in request.include
        self._logprobs = TextLogprobs(grammar.readers.thinking) if with_logprobs else None
        self._items: list[OutputItem] = []

    def opening(self) -> list[Event]:
        """The events before any output."""
        response = self._response("in_progress")
        return [{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")]

    def events(self, native: Event) -> Iterator[Event]:
        """The events for one native event, or for a whole native reply."""
        if self._logprobs:
            self._logprobs.add(native["meta_info"])
        for piece in native["pieces"]:
            yield from self._read(piece)
        if native["meta_info"]["finish_reason"]:
            yield from self._finish(native)

    def failure(self, error: EngineError) -> Iterator[Event]:
        """The events that end a stream in an error. The `openai` package raises on the key `error`."""
        details = error.to_dict()["error"]
        told = {"code": details["code_name"], "message": details["message"], "param": details["param"]}
        yield {"type": "error", **told, "error": {**details, **told}}
        for _ in self._close("incomplete"):  # A client would parse the unfinished text of a `done` event.
            pass
        code = "invalid_prompt" if error.status == 400 else "server_error"  # A response has fewer codes.
        yield {"type": "response.failed", "response": self._response("failed", error={**told, "code": code})}

    def _read(self, piece: Piece) -> Iterator[Event]:
        last, index = self._items[-1] if self._items else None, len(self._items)
        if piece.kind == "call":
            yield from self._open(CallItem(index, new_call_id(), piece.text))
            return
        rows = []
        if piece.kind == "reasoning_content" and not isinstance(last, ReasoningItem):
            yield from self._open(ReasoningItem(index, as_summary=self._as_summary, encrypted=self._encrypted))
        elif piece.kind == "content":
            if not isinstance(last, MessageItem):
                yield from self._open(MessageItem(index))
            if self._logprobs:
                self._logprobs.take(piece.skipped)
                rows = self._logprobs.take(piece.text)
        yield self._items[-1].extend(piece.text, rows)

    def _open(self, item: OutputItem) -> Iterator[Event]:
        yield from self._close("completed")
        self._items.append(item)
        yield from item.open()

    def _close(self, status: str) -> Iterator[Event]:
        if self._items:
            yield from self._items[-1].close(status)

    def _finish(self, native: Event) -> Iterator[Event]:
        """`completed` promises that the output satisfies the format or the tools, which a stop string can spoil."""
        end = ending(native)
        reason = native["meta_info"]["finish_reason"]["type"]
        state = "completed" if reason == "stop" and end.get("valid", True) else "incomplete"
        fields: dict[str, Any] = {name: end[name] for name in ("matched_stop", "steered", "valid") if name in end}
        if state == "completed":
            fields["completed_at"] = int(time.time())
            if not self._items:
                yield from self._open(MessageItem(0))
        elif reason == "length":
            fields["incomplete_details"] = {"reason": "max_output_tokens"}
        yield from self._close(state)
        response = self._response("cancelled" if reason == "abort" else state, usage=self._usage(native), **fields)
        yield {"type": f"response.{state}", "response": response}

    @staticmethod
    def _usage(native: Event) -> dict[str, Any]:
        counts = usage({0: native}, 1)
        return {
            "input_tokens": counts["prompt_tokens"],
            "input_tokens_details": {"cache_write_tokens": 0, **counts["prompt_tokens_details"]},
            "output_tokens": counts["completion_tokens"],
            "output_tokens_details": counts["completion_tokens_details"],
            "total_tokens": counts["total_tokens"],
        }

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        output = [item.snapshot() for item in self._items]
        return {**self._fields, "status": status, "output": output, **unset, **fields}


def _echo(request: ResponsesRequest) -> dict[str, Any]:
    """What a response repeats of its request. Schemas are shared and not copied, since they may be large."""
    stated, choice = request.text.format, request.tool_choice
    text_format: dict[str, Any] = {"type": stated.type if stated else "text"}
    if stated and stated.type == "json_schema":
        described = {"name": stated.name or "response", "description": stated.description}
        text_format |= {**described, "schema": stated.json_schema, "strict": True}
    return {
        "object": "response",
        "created_at": int(time.time()),
        **{name: getattr(request, name) for name in _ECHOED},
        "reasoning": request.reasoning.model_dump(),
        "text": {"format": text_format, "verbosity": request.text.verbosity},
        "tools": [{**dict(tool), "strict": True} for tool in request.tools],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(),
        "background": False,
        "previous_response_id": None,
        "store": False,
    }
