"""Reading the replies of /generate as results."""

from __future__ import annotations

import json
from typing import Any

from structgen.client.errors import InvalidOutputError, RequestError, ServerError, TruncatedError
from structgen.client.extract.merging import previewing
from structgen.client.extract.odds import LOGPROB_LISTS
from structgen.client.extract.result import Result
from structgen.client.extract.splitting import Span
from structgen.client.http.protocol import Json


def result_of(reply: Any, source_offset: int) -> Result:
    """The plain data of a finished reply, with its source spans moved by `source_offset`."""
    try:
        text, meta = reply["text"], reply["meta_info"]
        finish = meta["finish_reason"]
        kind = finish["type"]
    except (KeyError, TypeError):
        raise ServerError(f"not a finished reply of /generate: {str(reply)[:200]}", status=200) from None
    if kind == "length":
        raise TruncatedError(
            f"the output was cut off at {finish.get('length')} tokens; "
            "allow more with max_new_tokens, or bound the schema's strings and arrays",
            text=text,
        )
    if kind == "abort":
        raise ServerError(f"the request was aborted: {finish.get('message')}", status=finish.get("status_code") or 500)
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidOutputError(f"the output is not JSON: {error}", text=text) from None
    if meta.get("valid") is False:
        raise InvalidOutputError("the output does not satisfy the schema", text=text)
    if dropped := meta.get("dropped_prompt_tokens"):
        raise RequestError(f"the prompt is longer than the context, and the server cut {dropped} tokens", status=400)
    fields = meta.get("fields") or []
    for report in fields:
        if report.get("source_span"):
            report["source_span"] = [offset + source_offset for offset in report["source_span"]]
    return Result(value, fields, text=text, steered=bool(meta.get("steered")))


class PartialView:
    """Follows the stream of one chunk, and shows the record so far beside the chunks that are done."""

    def __init__(self, done: dict[Span, Result], chunk: Span, document: str) -> None:
        self._preview = previewing(done, chunk, document)
        self.restart()

    def restart(self) -> None:
        """Get ready for another stream."""
        self.reply: Json = {"text": ""}
        self._value: Any = None

    def update(self, event: Json) -> Result | None:
        """Take an event, and give a partial result if the value has grown."""
        from pydantic_core import from_json

        text = self.reply["text"] + event["text"] if _is_delta(event) else event["text"]
        for name in LOGPROB_LISTS if _is_delta(event) else ():
            event["meta_info"][name] = [
                *self.reply.get("meta_info", {}).get(name, ()),
                *event["meta_info"].get(name, ()),
            ]
        self.reply = {**event, "text": text}
        try:
            value = from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None
        if value == self._value:
            return None
        self._value = value
        return self._preview(Result(value, text=text, partial=True))


def _is_delta(event: Json) -> bool:
    """Whether the event holds only what is new, as those of a server with --incremental-streaming-output do."""
    return "output_ids" in event and len(event["output_ids"]) < event["meta_info"].get("completion_tokens", 0)
