"""POST /v1/completions."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response

from structgen.engine.errors import RequestError
from structgen.engine.wire.sizes import by_size
from structgen.server.exchange import Exchange, exchange_of
from structgen.server.openai.envelope import Choice, Event, ending
from structgen.server.openai.foreign_fields import parse_request
from structgen.server.openai.logprobs import CompletionLogprobsWriter
from structgen.server.openai.native_call import NativeCall, prompt_field
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.requests import CompletionRequest
from structgen.server.openai.served_model import served_model
from structgen.server.responses import EventStream, JsonReply

_DEFAULT_MAX_TOKENS = 16


async def completions(http: Request) -> Response:
    """Continue a raw prompt, or a batch of them."""
    exchange, served = exchange_of(http), await served_model(http)
    body = await exchange.json()
    request = await by_size(body, parse_request, CompletionRequest, body)
    call = await by_size(body, NativeCall, request, served, "cmpl")
    n = call.settings.get("n", 1)
    if request.best_of > n:
        raise RequestError(f"is not supported above n ({n})", "best_of")
    grammar = await by_size(body, OutputGrammar, call.answer, call.settings)
    has_limit = "max_new_tokens" in call.settings or call.settings.get("use_remaining_context")
    if grammar.constraint is None and not has_limit:
        call.params["max_new_tokens"] = max(_DEFAULT_MAX_TOKENS, call.settings.get("min_new_tokens", 0))
    field = prompt_field(request.prompt)
    call.body[field], call.fields[field] = request.prompt, "prompt"
    if field == "text":
        call.body["add_special_tokens"] = request.add_special_tokens
    with_logprobs = request.logprobs is not None and request.logprobs is not False
    if with_logprobs:
        start = 0 if request.echo else -1
        call.body.update(return_logprob=True, top_logprobs_num=request.logprobs, logprob_start_len=start)

    reply = await call.send(exchange, grammar)
    choices = _Choices(await _prompt_texts(exchange, request.prompt) if request.echo else [], n, with_logprobs)
    if request.stream:
        return EventStream(call.envelope.stream("text_completion", reply, choices.chunks))
    return JsonReply(await call.envelope.whole("text_completion", reply, choices.choice))


class _Choices:
    """Makes a choice of each native reply or event."""

    def __init__(self, echoed_prompts: list[str], n: int, with_logprobs: bool) -> None:
        self._echoed_prompts = echoed_prompts
        self._n = n
        self._with_logprobs = with_logprobs
        self._begun: dict[int, CompletionLogprobsWriter] = {}

    def choice(self, index: int, event: Event) -> Choice:
        echo = ""
        if index not in self._begun:
            echo = self._echoed_prompts[index // self._n] if self._echoed_prompts else ""
            self._begun[index] = CompletionLogprobsWriter(echo)
        logprobs = self._begun[index].take(event["meta_info"]) if self._with_logprobs else None
        return {"index": index, "text": echo + event["text"], "logprobs": logprobs, **ending(event)}

    def chunks(self, index: int, event: Event) -> Iterator[Choice]:
        choice = self.choice(index, event)
        if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
            yield choice


async def _prompt_texts(exchange: Exchange, prompts: str | list[Any]) -> list[str]:
    if prompt_field(prompts) == "input_ids":
        prompts = (await exchange.backend.detokenize({"tokens": prompts, "skip_special_tokens": False}))["text"]
    return [prompts] if isinstance(prompts, str) else prompts
