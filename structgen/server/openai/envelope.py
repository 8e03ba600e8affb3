"""What is alike in every reply and chunk of a request: its id, its usage and how a choice ended."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

from structgen.host.pacing import paced
from structgen.host.threads import run_aside
from structgen.server.openai.requests import GenerationRequest
from structgen.server.openai.served_model import ServedModel

Event = dict[str, Any]
Choice = dict[str, Any]

_LONG_TOKENS = 4096


class Envelope:
    """Wraps the choices of one request."""

    def __init__(self, request: GenerationRequest, served: ServedModel, id_prefix: str, n: int) -> None:
        given = request.rid or request.request_id
        self.id = given if given and isinstance(given, str) else f"{id_prefix}-{uuid.uuid4().hex}"
        self._fields = {"id": self.id, "created": int(time.time()), "model": request.model or served.name}
        self._options = request.stream_options
        self._n = n
        self._has_strict_types = served.strict_types

    async def whole(self, kind: str, replies: Event | list[Event], choice: Callable[[int, Event], Choice]) -> Event:
        """The unstreamed reply, with one choice for each native reply."""
        numbered = dict(enumerate(replies if isinstance(replies, list) else [replies]))
        choices = [
            await run_aside(choice, index, reply) if _is_long(reply) else choice(index, reply)
            async for index, reply in paced(numbered.items())
        ]
        choices = [self._typed(one) for one in choices]
        return {**self._fields, "object": kind, "choices": choices, "usage": usage(numbered, self._n)}

    async def stream(
        self,
        kind: str,
        events: AsyncIterator[Event],
        choices: Callable[[int, Event], Iterator[Choice]],
        first: Iterable[Choice] = (),
    ) -> AsyncIterator[dict[str, Any]]:
        """A chunk for each of the `first` choices, then for each of those that a native event gives."""
        fields: dict[str, Any] = {**self._fields, "object": kind}
        if self._options.include_usage:
            fields["usage"] = None
        latest: dict[int, Event] = {}
        for choice in first:
            yield {**fields, "choices": [choice]}
        async for event in events:
            index = event.get("index", 0)
            latest[index] = event
            if self._options.continuous_usage_stats:
                fields["usage"] = usage({0: event}, 1)
            made: Iterable[Choice] = choices(index, event)
            if _is_long(event):
                made = await run_aside(list, made)
            for choice in made:
                yield {**fields, "choices": [self._typed(choice)]}
        if self._options.include_usage:
            yield {**fields, "choices": [], "usage": usage(latest, self._n)}

    def _typed(self, choice: Choice) -> Choice:
        """OpenAI has no reason `abort`. Of those that it has, only `length` says that the text is not whole."""
        return {**choice, "finish_reason": "length"} if self._has_strict_types and "aborted" in choice else choice


def _is_long(event: Event) -> bool:
    """Whether reading its tokens would keep the event loop for more than a few milliseconds."""
    return len(event["output_ids"]) + len(event["meta_info"].get("input_token_logprobs", ())) > _LONG_TOKENS


def usage(replies: dict[int, Event], n: int) -> dict[str, Any]:
    """Counts each prompt once, by the first of its `n` choices, and the output of them all."""
    prompts = [reply["meta_info"] for index, reply in replies.items() if index % n == 0]
    read = sum(meta["prompt_tokens"] for meta in prompts)
    written = sum(reply["meta_info"].get("completion_tokens", 0) for reply in replies.values())
    details = {"cached_tokens": sum(meta.get("cached_tokens", 0) for meta in prompts)}
    if dropped := sum(meta.get("dropped_prompt_tokens", 0) for meta in prompts):
        details["dropped_tokens"] = dropped
    counts = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    thought = sum(reply["meta_info"].get("reasoning_tokens", 0) for reply in replies.values())
    return {**counts, "prompt_tokens_details": details, "completion_tokens_details": {"reasoning_tokens": thought}}


def ending(event: Event) -> dict[str, Any]:
    """The keys of a choice that say whether it has ended, and how."""
    meta = event["meta_info"]
    reason = meta["finish_reason"]
    if reason is None:
        return {"finish_reason": None}
    verdict = {name: meta[name] for name in ("valid", "steered") if name in meta}
    if reason["type"] == "abort":
        verdict["aborted"] = True
    return {"finish_reason": reason["type"], "matched_stop": reason.get("matched"), **verdict}
