"""A request's messages as the engine's."""

from typing import Any, NamedTuple

from structgen.server.openai.requests import ChatMessage, RefusalPart, ThinkingPart


class Turn(NamedTuple):
    """A native message, and the place in the request's messages of the one that it was made from."""

    message: dict[str, Any]
    origin: int


def native_message(message: ChatMessage) -> dict[str, Any]:
    """All but its calls."""
    native = {**(message.model_extra or {}), "role": message.role}
    if not isinstance(message.content, list):
        return {**native, "content": message.refusal if message.refusal and not message.content else message.content}
    if thoughts := [part.thought() for part in message.content if isinstance(part, ThinkingPart)]:
        native["reasoning_content"] = native.get("reasoning_content") or "".join(thoughts)
    said = (part for part in message.content if not isinstance(part, ThinkingPart))
    parts = [text_part(part.refusal) if isinstance(part, RefusalPart) else part.model_dump() for part in said]
    return {**native, "content": parts}


def parts_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    """A native message's content as a list."""
    content = message["content"] or []
    return content if isinstance(content, list) else [text_part(content)]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
