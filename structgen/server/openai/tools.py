"""What a request lets the model do with its tools."""

from dataclasses import dataclass
from typing import Any

from structgen.engine.errors import RequestError
from structgen.engine.wire.validation import quote
from structgen.server.openai.call_reader import reads_back
from structgen.server.openai.call_syntax import CallSyntax
from structgen.server.openai.requests import ChatRequest, NamedToolChoice

_LISTED = ("name", "description", "parameters")


@dataclass(frozen=True)
class Function:
    """A function that may be called. `param` is how errors name its schema."""

    name: str
    schema: dict[str, Any]
    param: str


@dataclass(frozen=True)
class ToolUse:
    """The prompt lists every tool, also when one is chosen, so that a conversation keeps its cached prefix."""

    syntax: CallSyntax
    listed: list[dict[str, Any]]
    functions: list[Function]
    required: bool
    parallel: bool


def tool_use(request: ChatRequest, syntax: CallSyntax) -> ToolUse | None:
    """None if the model is to see no tools."""
    functions, choice = _functions(request), request.tool_choice
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if not functions:
        raise RequestError("forces a call, but there are no tools", "tool_choice")
    for index, name in enumerate(functions):
        if not reads_back(syntax, name):
            cause = f"{quote(name)} cannot be told from its arguments in {syntax.name} syntax; use a plainer name"
            raise RequestError(cause, f"tools[{index}].function.name")
    if isinstance(choice, NamedToolChoice):
        if choice.function.name not in functions:
            raise RequestError(f"{quote(choice.function.name)} is not among the tools", "tool_choice.function.name")
        functions = {choice.function.name: functions[choice.function.name]}
    listed = [
        {"type": "function", "function": {key: getattr(tool.function, key) for key in _LISTED}}
        for tool in request.tools
    ]
    parallel = request.parallel_tool_calls and not isinstance(choice, NamedToolChoice) and syntax.separator is not None
    return ToolUse(syntax, listed, list(functions.values()), required=choice != "auto", parallel=parallel)


def _functions(request: ChatRequest) -> dict[str, Function]:
    functions: dict[str, Function] = {}
    for index, tool in enumerate(request.tools):
        name, where = tool.function.name, f"tools[{index}].function"
        if name in functions:
            raise RequestError(f"{quote(name)} is the name of an earlier tool too", f"{where}.name")
        functions[name] = Function(name, {**tool.function.parameters, "type": "object"}, f"{where}.parameters")
    return functions
