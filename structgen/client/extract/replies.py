"""Reading the replies of /generate as results."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from structgen.client import exact_json
from structgen.client.errors import InvalidOutputError, RequestError, ServerError, TruncatedError
from structgen.client.extract.merging import previewing
from structgen.client.extract.odds import LOGPROB_LISTS
from structgen.client.extract.result import FieldReport, Result
from structgen.client.extract.splitting import Span
from structgen.client.extract.tree import leaves, tree_of, written
from structgen.client.http.protocol import Json

# A partial result costs as much as the text so far. So a long text is read again only once it has grown by a share.
_READ_EACH_TOKEN_CHARS = 8192
_READS_AS_IT_GROWS = 64


def result_of(reply: Any, source_offset: int) -> Result:
    """The plain data of a finished reply, with its source spans moved by `source_offset`."""
    try:
        text, meta = reply["text"], reply["meta_info"]
        finish = meta["finish_reason"]
        kind = finish["type"]
    except (KeyError, TypeError):
        raise ServerError(f"not a finished reply of /generate: {str(reply)[:200]}", status=200) from None
    fields = meta.get("fields") or []
    for report in fields:
        if report.get("source_span"):
            report["source_span"] = [offset + source_offset for offset in report["source_span"]]
    if kind == "length":
        thought = meta.get("reasoning_tokens", 0)
        bound = "the thought with thinking_token_budget" if thought and not text else "the schema's strings and arrays"
        raise TruncatedError(
            f"the output was cut off at {finish.get('length')} tokens"
            + f", of which the thought took {thought}" * bool(thought)
            + f"; allow more with max_new_tokens, or bound {bound}",
            text=text,
            partial=_finished_values(text, fields),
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
    return Result(value, fields, text=text, steered=bool(meta.get("steered")))


def _finished_values(cut_text: str, fields: list[FieldReport]) -> Result | None:
    """An output that was cut off, closed after its last whole value. The server reports on just those."""
    from pydantic_core import from_json

    end = max((report["span"][1] for report in fields if report["pointer"]), default=0)
    try:
        tree = tree_of(Result(from_json(cut_text[:end], allow_partial=True), fields, partial=True), (0, 0))
    except ValueError:
        return None
    for _, leaf in leaves(tree):
        if leaf.report:
            leaf.value = exact_json.loads(cut_text[slice(*leaf.report["span"])])  # With every digit.
    return written(tree)


class PartialView:
    """Follows the stream of one chunk."""

    def __init__(self) -> None:
        self._preview: Callable[[Result], Result] | None = None
        self.restart()

    @property
    def is_shown(self) -> bool:
        return self._preview is not None

    def show(self, done: dict[Span, Result], chunk: Span, document: str) -> None:
        """From now on, give the record so far, merged with those of the chunks before this one."""
        self._preview = previewing(done, chunk, document)

    def restart(self) -> None:
        """Get ready for another stream."""
        self.reply: Json = {"text": ""}
        self._value: Any = None
        self._next_read = 0

    def update(self, event: Json) -> Result | None:
        """Take an event, and give a partial result if the value has grown."""
        from pydantic_core import from_json

        text = self.reply["text"] + event["text"] if _is_delta(event) else event["text"]
        for name in LOGPROB_LISTS if _is_delta(event) else ():
            so_far = self.reply.get("meta_info", {}).get(name, [])
            so_far += event["meta_info"].get(name, ())
            event["meta_info"][name] = so_far
        if "reasoning_content" in event and _is_delta(event):
            event["reasoning_content"] = self.reply.get("reasoning_content", "") + event["reasoning_content"]
        self.reply = {**event, "text": text}
        if self._preview is None or len(text) < self._next_read:
            return None
        if len(text) > _READ_EACH_TOKEN_CHARS:
            self._next_read = len(text) + len(text) // _READS_AS_IT_GROWS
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
