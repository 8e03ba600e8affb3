"""POST /v1/chat/completions."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.thinking.markers import Thinking
from structgen.engine.wire.requests import ChatOptions, TextPart
from structgen.engine.wire.sizes import by_size
from structgen.host.pacing import paced
from structgen.server.exchange import Exchange, exchange_of
from structgen.server.openai.chat_choice import ChatChoiceWriter
from structgen.server.openai.conversation import fit_conversation, template_tools
from structgen.server.openai.foreign_fields import parse_request
from structgen.server.openai.native_call import NativeCall, renamed
from structgen.server.openai.output_grammar import OutputGrammar
from structgen.server.openai.output_reader import with_pieces
from structgen.server.openai.requests import ChatRequest, JsonSchemaFormat
from structgen.server.openai.served_model import ServedModel, served_model
from structgen.server.openai.tools import ToolUse, tool_use
from structgen.server.responses import EventStream, JsonReply

_SWITCHES = ("enable_thinking", "thinking")  # The template variables that turn thinking on and off


async def chat_completions(http: Request) -> Response:
    """Answer a conversation, with text, constrained output or tool calls."""
    exchange, served = exchange_of(http), await served_model(http)
    body = await exchange.json()
    request = await by_size(body, parse_request, ChatRequest, body)
    tools = await by_size(body, tool_use, request, served.template.syntax)
    call, _, reply = await start_chat(exchange, served, request, tools, body)
    indices = paced(range(call.settings.get("n", 1)))
    choices = [ChatChoiceWriter(index, with_logprobs=request.logprobs) async for index in indices]
    if not request.stream:
        return JsonReply(await call.envelope.whole("chat.completion", reply, lambda i, one: choices[i].whole(one)))
    first = [choice.opening_chunk() for choice in choices]
    chunks = call.envelope.stream("chat.completion.chunk", reply, lambda i, one: choices[i].chunks(one), first)
    return EventStream(chunks)


async def start_chat(
    exchange: Exchange, served: ServedModel, request: ChatRequest, tools: ToolUse | None, body: dict[str, Any]
) -> tuple[NativeCall, OutputGrammar, Any]:
    """The native call, the grammar that holds its output, and its reply or events, read. `body` is only weighed."""
    _check(request, tools)
    call = await by_size(body, _native_call, request, served, tools)
    chat = await by_size(body, _chat_options, request, served, tools)
    thinking = await _thinking(exchange, request, call, chat, served.thinking) if served.thinking else None
    if tools and tools.syntax.channels and request.continue_final_message:
        tools = None  # The answer's channel is open, and no call follows that.
    grammar = await by_size(body, OutputGrammar, call.answer, call.settings, tools, thinking)
    if grammar.constraint is None:
        call.params["use_remaining_context"] = True

    reply = await call.send(exchange, grammar, chat)
    source = request.source[0] if isinstance(request.source, list) else request.source
    return call, grammar, await with_pieces(reply, grammar, exchange.backend, source)


def _check(request: ChatRequest, tools: ToolUse | None) -> None:
    if request.top_logprobs and not request.logprobs:
        raise RequestError("needs logprobs to be true", "top_logprobs")
    if request.continue_final_message and request.messages[-1].role != "assistant":
        raise RequestError("needs the last message to be an assistant's", "continue_final_message")
    if request.continue_final_message and tools and tools.required and tools.syntax.channels:
        raise RequestError("forces a call, which this model cannot make in an answer that it continues", "tool_choice")


def _native_call(request: ChatRequest, served: ServedModel, tools: ToolUse | None) -> NativeCall:
    call = NativeCall(request, served, "chatcmpl")
    if tools and tools.syntax.spaces_freely and not call.answer and served.allows_flexible:
        call.params["whitespace"] = call.settings.get("whitespace", "flexible")
    in_json = call.answer is not None and call.answer.kind == "json_schema"
    turns = fit_conversation(request.messages, tools, served.template, _format_note(request), in_json=in_json)
    call.params = {**served.chat_defaults, **call.params}
    call.body["messages"] = [turn.message for turn in turns]
    call.body.update(return_logprob=request.logprobs, top_logprobs_num=request.top_logprobs)
    call.fields.update({f"messages[{place}]": f"messages[{turn.origin}]" for place, turn in enumerate(turns)})
    # Parts move when turns are joined or labelled, but images keep their order.
    given = _image_places([message.content for message in request.messages])
    call.fields.update(zip(_image_places([turn.message["content"] for turn in turns]), given, strict=True))
    return call


def _format_note(request: ChatRequest) -> str:
    """What the caller says that its response format is for."""
    stated = request.response_format
    description = stated.json_schema.description if isinstance(stated, JsonSchemaFormat) else None
    return f"Answer in JSON, as described here: {description}" if description else ""


def _image_places(contents: list[Any]) -> Iterator[str]:
    for turn, content in enumerate(contents):
        for index, part in enumerate(content if isinstance(content, list) else ()):
            if dict(part)["type"] in ("image", "image_url"):
                yield f"messages[{turn}].content[{index}]"


def _chat_options(request: ChatRequest, served: ServedModel, tools: ToolUse | None) -> ChatOptions:
    variables: dict[str, Any] = request.model_dump(include={"reasoning_effort", "verbosity"}, exclude_none=True)
    if request.reasoning_effort is not None:
        given = [value for name in _SWITCHES if isinstance(value := request.chat_template_kwargs.get(name), bool)]
        variables |= dict.fromkeys(_SWITCHES, given[0] if given else request.reasoning_effort != "none")
    return ChatOptions(
        tools=template_tools(tools, served.template),
        template_kwargs={**variables, **request.chat_template_kwargs},
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
    )


async def _thinking(
    exchange: Exchange, request: ChatRequest, call: NativeCall, chat: ChatOptions, style: Thinking
) -> Thinking | None:
    try:
        prompt = await exchange.backend.render_chat(call.body["messages"], chat)
    except EngineError as error:
        raise renamed(error, call.fields) from None
    parts = request.messages[-1].parts() if request.continue_final_message else []
    continued = "".join(part.text for part in parts if isinstance(part, TextPart))
    switched_off = any(chat.template_kwargs.get(name) is False for name in _SWITCHES)
    return style.left_by(prompt, continued, switched_off=switched_off)
