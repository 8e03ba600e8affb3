"""A Responses request as a chat request, and the chat route's errors in the caller's own terms."""

import dataclasses
import uuid
from typing import Any

from structgen.engine.errors import EngineError, RequestError
from structgen.engine.wire.lookalikes import is_neutral
from structgen.engine.wire.validation import quote
from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.foreign_fields import parse_request
from structgen.server.openai.native_call import renamed
from structgen.server.openai.requests import ChatRequest, GenerationRequest
from structgen.server.openai.responses.history import History
from structgen.server.openai.responses.request import LOGPROBS, AllowedTools, ChosenFunction, ResponsesRequest
from structgen.server.openai.tools import ToolUse, tool_use

_TRANSLATED = ResponsesRequest.model_fields.keys() - GenerationRequest.model_fields.keys()
_FORMAT_PLACES = ("response_format.json_schema", "response_format")  # The longer first.


class AsChat:
    """Holds the chat body. Fields that the two routes share, or that neither knows, go into it as they came."""

    def __init__(self, request: ResponsesRequest, body: dict[str, Any], start: int = 0) -> None:
        """`start` is where the conversation begins among the input items."""
        self._request = request
        self.id = request.rid or request.request_id or f"resp_{uuid.uuid4().hex}"
        self._body = {name: value for name, value in body.items() if name not in _TRANSLATED}
        self._means_text_format = is_neutral(body.get("response_format"))  # Where a message says response_format
        history = History(request, start)
        self._places = {**history.places, "tool_choice.function": "tool_choice"}  # The chat body's: the caller's.
        self._body.update(
            messages=history.messages,
            n=request.n,  # Whatever the operator prefers
            parallel_tool_calls=request.parallel_tool_calls,
            top_logprobs=request.top_logprobs,
        )
        if not request.rid and not request.request_id:
            self._body["rid"] = self.id
        if request.top_logprobs or LOGPROBS in request.include:
            self._body["logprobs"] = True
        if request.max_tokens is None:
            self._places["max_tokens"] = "max_output_tokens"
        self._move(request.max_output_tokens, "max_output_tokens", "max_completion_tokens")
        self._move(request.reasoning.effort, "reasoning.effort", "reasoning_effort")
        self._move(request.text.verbosity, "text.verbosity", "verbosity")
        self._add_tools(body)
        # An agent sends its answer's format at every step, also where a forced call leaves no text for it to hold.
        if self._body["tool_choice"] in ("auto", "none"):
            self._add_format(body)

    def parsed(self, syntax: CallSyntax) -> tuple[ChatRequest, ToolUse | None]:
        """The chat request, and what it lets the model do with its tools."""
        chat = parse_request(ChatRequest, self._body)
        tools, choice = tool_use(chat, syntax), self._request.tool_choice
        if not isinstance(choice, AllowedTools):
            return chat, tools
        offered = {function.name: function for function in tools.functions} if tools else {}
        for index, allowed in enumerate(choice.tools):
            if allowed.name not in offered:
                raise RequestError(f"{quote(allowed.name)} is not among the tools", f"tool_choice.tools[{index}].name")
        functions = {allowed.name: offered[allowed.name] for allowed in choice.tools}
        return chat, tools and dataclasses.replace(tools, functions=list(functions.values()))

    def located(self, error: EngineError) -> EngineError:
        """An error about the chat body, as one about the caller's."""
        error, cause = renamed(error, self._places), error.cause
        for place in _FORMAT_PLACES if self._means_text_format else ():
            cause = cause.replace(place, "text.format")
        return type(error)(cause, error.param, error.status, error.details)

    def _move(self, value: Any, place: str, name: str) -> None:
        if value is None:
            return
        if not is_neutral(self._body.get(name)):
            raise RequestError(f"cannot be given beside {place}", name)
        self._body[name], self._places[name] = value, place

    def _add_format(self, body: dict[str, Any]) -> None:
        stated = self._request.text.format
        if stated is None or stated.type == "text":
            return
        given = body["text"]["format"]
        nested = {"type": stated.type, "json_schema": _untyped(given)} if stated.type == "json_schema" else given
        self._move(nested, "text.format", "response_format")
        self._places.update(dict.fromkeys(_FORMAT_PLACES, "text.format"))

    def _add_tools(self, body: dict[str, Any]) -> None:
        tools, choice = body.get("tools") or [], self._request.tool_choice
        self._body["tools"] = [{"function": _untyped(tool)} for tool in tools]
        self._places.update({f"tools[{index}].function": f"tools[{index}]" for index in range(len(tools))})
        if isinstance(choice, ChosenFunction):
            self._body["tool_choice"] = {"function": {"name": choice.name}}
        else:
            self._body["tool_choice"] = choice.mode if isinstance(choice, AllowedTools) else choice


def _untyped(given: dict[str, Any]) -> dict[str, Any]:
    """Unknown keys stay, for the chat route to judge."""
    return {key: value for key, value in given.items() if key != "type"}
