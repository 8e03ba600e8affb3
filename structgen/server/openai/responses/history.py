"""A request's instructions and input items as the messages of a chat."""

from typing import Any

from structgen.engine.errors import RequestError
from structgen.server.openai.responses.request import (
    Content,
    InputCall,
    InputCallOutput,
    InputImage,
    InputItem,
    InputMessage,
    InputReasoning,
    InputText,
    ResponsesRequest,
)


def starts_to_try(request: ResponsesRequest) -> list[int]:
    """Where the conversation may begin, the earliest first. A call thus stays with its output.

    Each start drops a further quarter of the turns, so the tries are few, and the last one keeps only the last turn.
    """
    starts, turns = [0], request.turn_starts() if request.truncation == "auto" else []
    while len(turns) > 1:
        turns = turns[max(1, len(turns) // 4) :]
        starts.append(turns[0])
    return starts


class History:
    """`places` gives the caller's name for each place in `messages` that an error may name.

    Templates want one system turn and speakers that alternate. So a system message joins the instructions before it,
    and the assistant's thinking, text and calls, which are items of their own, make one turn.
    """

    def __init__(self, request: ResponsesRequest, start: int = 0) -> None:
        """Of the items before `start`, only system and developer messages are kept."""
        self.messages: list[dict[str, Any]] = []
        self.places = {"messages": "input"}
        if request.instructions:
            self._add_content(self._open("system", "instructions"), request.instructions, "instructions")
        if isinstance(request.input, str):
            self._add_content(self._open("user", "input"), request.input, "input")
        else:
            first_thought = max(request.turn_starts(), default=0) if request.reasoning.context == "current_turn" else 0
            for index, item in enumerate(request.input):
                is_standing = isinstance(item, InputMessage) and item.role in ("system", "developer")
                if (index >= start or is_standing) and (index >= first_thought or not isinstance(item, InputReasoning)):
                    self._add(item, f"input[{index}]")
        if not self.messages:
            raise RequestError("needs a message", "input")
        for message in self.messages:
            if "reasoning_content" in message:
                message["reasoning_content"] = "\n\n".join(message["reasoning_content"])

    def _add(self, item: InputItem, place: str) -> None:
        if isinstance(item, InputReasoning):
            if thought := item.thought():
                self._joined("assistant", place).setdefault("reasoning_content", []).append(thought)
        elif isinstance(item, InputCall):
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            self._joined("assistant", place).setdefault("tool_calls", []).append(call)
        elif isinstance(item, InputCallOutput):
            message = self._open("tool", place)
            message["tool_call_id"] = item.call_id
            self._add_content(message, item.output, f"{place}.output")
        else:
            follows_system = item.role == "developer" and self._last_role() == "system"
            role = "system" if follows_system else item.role
            message = self._open(role, place) if role == "user" else self._joined(role, place)
            self._add_content(message, item.content, f"{place}.content")

    def _last_role(self) -> str | None:
        return self.messages[-1]["role"] if self.messages else None

    def _joined(self, role: str, place: str) -> dict[str, Any]:
        return self.messages[-1] if self._last_role() == role else self._open(role, place)

    def _open(self, role: str, place: str) -> dict[str, Any]:
        self.places[f"messages[{len(self.messages)}]"] = place
        self.messages.append({"role": role, "content": []})
        return self.messages[-1]

    def _add_content(self, message: dict[str, Any], content: Content, place: str) -> None:
        """Add to the last message."""
        parts, in_chat = message["content"], f"messages[{len(self.messages) - 1}].content"
        self.places.setdefault(in_chat, place)
        if isinstance(content, str):
            parts.append({"type": "text", "text": content})
            return
        for index, part in enumerate(content):
            if isinstance(part, InputImage):
                self.places[f"{in_chat}[{len(parts)}]"] = f"{place}[{index}]"
                parts.append({"type": "image_url", "image_url": part.image_url})
            else:
                parts.append({"type": "text", "text": part.text if isinstance(part, InputText) else part.refusal})
