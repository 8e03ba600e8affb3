"""One choice of a chat reply: native events in, a message or its deltas out."""

import uuid
from collections.abc import Iterator
from typing import Any

from structgen.server.openai.envelope import Choice, Event, ending
from structgen.server.openai.logprobs import chat_logprobs
from structgen.server.openai.pieces import Piece

_FIELDS = {"reasoning_content": "reasoning_content", "content": "content", "gap": "content"}  # By a piece's kind


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


class ChatChoiceWriter:
    """Its events have passed through an `OutputReader`."""

    def __init__(self, index: int, *, with_logprobs: bool) -> None:
        self._index = index
        self._with_logprobs = with_logprobs
        self._num_calls = 0

    def opening_chunk(self) -> Choice:
        """The first chunk of a stream. Clients join repeated strings, so no other has the role."""
        return self._chunk({"role": "assistant", "content": ""}, None, {"finish_reason": None})

    def chunks(self, event: Event) -> Iterator[Choice]:
        """The chunks for one event of a stream. The first has the logprobs of the event's tokens."""
        logprobs = self._logprobs(event) if event["output_ids"] else None
        for piece in event["pieces"]:
            yield self._chunk(self._delta(piece), logprobs, {"finish_reason": None})
            logprobs = None
        if logprobs or event["meta_info"]["finish_reason"]:
            yield self._chunk({}, logprobs, self._ending(event))

    def whole(self, reply: Event) -> Choice:
        """The choice of an unstreamed reply."""
        message: dict[str, Any] = {"role": "assistant", "content": None}
        for kind, text, _ in reply["pieces"]:
            if kind == "call":
                message.setdefault("tool_calls", []).append(self._new_call(text))
            elif kind == "arguments":
                message["tool_calls"][-1]["function"]["arguments"] += text
            else:
                message[_FIELDS[kind]] = (message.get(_FIELDS[kind]) or "") + text
        if message.keys() == {"role", "content"}:
            message["content"] = message["content"] or ""
        return {
            "index": self._index,
            "message": {**message, "refusal": None},
            "logprobs": self._logprobs(reply),
            **self._ending(reply),
        }

    def _delta(self, piece: Piece) -> dict[str, Any]:
        if piece.kind == "call":
            call = self._new_call(piece.text)
        elif piece.kind == "arguments":
            call = {"function": {"arguments": piece.text}}
        else:
            return {_FIELDS[piece.kind]: piece.text}
        return {"tool_calls": [{"index": self._num_calls - 1, **call}]}

    def _new_call(self, name: str) -> dict[str, Any]:
        self._num_calls += 1
        return {"id": new_call_id(), "type": "function", "function": {"name": name, "arguments": ""}}

    def _chunk(self, delta: dict[str, Any], logprobs: dict[str, Any] | None, end: dict[str, Any]) -> Choice:
        return {"index": self._index, "delta": delta, "logprobs": logprobs, **end}

    def _logprobs(self, event: Event) -> dict[str, Any] | None:
        return chat_logprobs(event["meta_info"]) if self._with_logprobs else None

    def _ending(self, event: Event) -> dict[str, Any]:
        """The reason `tool_calls` promises that every call is whole."""
        end = ending(event)
        if self._num_calls and end["finish_reason"] == "stop" and end["valid"]:
            end["finish_reason"] = "tool_calls"
        return end
