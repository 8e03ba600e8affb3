"""The items of a response's output, each with the events that open, extend and close it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from structgen.server.openai.envelope import Event
from structgen.server.openai.responses.request import NOT_ENCRYPTED
from structgen.server.openai.responses.text_logprobs import Row, listed


class OutputItem(ABC):
    """An event shares nothing that changes later, so it may be written at any time."""

    def __init__(self, index: int, id_prefix: str) -> None:
        self._index = index
        self._id = f"{id_prefix}_{uuid.uuid4().hex}"
        self._texts: list[str] = []
        self.status = "in_progress"

    def open(self) -> Iterator[Event]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self.snapshot()}
        yield from self._opening()

    def extend(self, text: str, rows: list[Row]) -> Event:
        """The event for more text, which the tokens of `rows` spell."""
        self._texts.append(text)
        return self._delta(text, rows)

    def close(self, status: str) -> Iterator[Event]:
        self.status, self._texts = status, ["".join(self._texts)]
        yield from self._closing(self._texts[0])
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.snapshot()}

    def snapshot(self) -> dict[str, Any]:
        """The item as the protocol has it: empty while it is in progress, and then whole."""
        text = None if self.status == "in_progress" else self._texts[0]
        return {"id": self._id, "status": self.status, **self._fields(text)}

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index, **fields}

    @abstractmethod
    def _fields(self, text: str | None) -> dict[str, Any]: ...

    @abstractmethod
    def _opening(self) -> list[Event]: ...

    @abstractmethod
    def _delta(self, text: str, rows: list[Row]) -> Event: ...

    @abstractmethod
    def _closing(self, text: str) -> list[Event]: ...


class MessageItem(OutputItem):
    """Text for the user."""

    def __init__(self, index: int) -> None:
        super().__init__(index, "msg")
        self._rows: list[Row] = []

    def _part(self, text: str, rows: list[Row]) -> dict[str, Any]:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": listed(rows)}

    def _fields(self, text: str | None) -> dict[str, Any]:
        content = [] if text is None else [self._part(text, self._rows)]
        return {"type": "message", "role": "assistant", "content": content}

    def _opening(self) -> list[Event]:
        return [self._event("content_part.added", content_index=0, part=self._part("", []))]

    def _delta(self, text: str, rows: list[Row]) -> Event:
        self._rows += rows
        return self._event("output_text.delta", content_index=0, delta=text, logprobs=listed(rows))

    def _closing(self, text: str) -> list[Event]:
        return [
            self._event("output_text.done", content_index=0, text=text, logprobs=listed(self._rows)),
            self._event("content_part.done", content_index=0, part=self._part(text, self._rows)),
        ]


class ReasoningItem(OutputItem):
    """The thinking. Some clients read only a summary, and some send back only `encrypted_content`."""

    def __init__(self, index: int, *, as_summary: bool, encrypted: bool) -> None:
        super().__init__(index, "rs")
        self._encrypted = encrypted
        self._key, self._part_type, self._part_event, self._text_event = (
            ("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")
            if as_summary
            else ("content", "reasoning_text", "content_part", "reasoning_text")
        )
        self._place = {f"{self._key}_index": 0}

    def _part(self, text: str) -> dict[str, Any]:
        return {"type": self._part_type, "text": text}

    def _fields(self, text: str | None) -> dict[str, Any]:
        fields = {"type": "reasoning", "summary": [], self._key: [] if text is None else [self._part(text)]}
        return {**fields, "encrypted_content": NOT_ENCRYPTED + text} if self._encrypted and text else fields

    def _opening(self) -> list[Event]:
        return [self._event(f"{self._part_event}.added", **self._place, part=self._part(""))]

    def _delta(self, text: str, rows: list[Row]) -> Event:
        return self._event(f"{self._text_event}.delta", **self._place, delta=text)

    def _closing(self, text: str) -> list[Event]:
        return [
            self._event(f"{self._text_event}.done", **self._place, text=text),
            self._event(f"{self._part_event}.done", **self._place, part=self._part(text)),
        ]


class CallItem(OutputItem):
    """A call of a function, whose text is its arguments."""

    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index, "fc")
        self._call_id = call_id
        self._name = name

    def _fields(self, text: str | None) -> dict[str, Any]:
        return {"type": "function_call", "call_id": self._call_id, "name": self._name, "arguments": text or ""}

    def _opening(self) -> list[Event]:
        return []

    def _delta(self, text: str, rows: list[Row]) -> Event:
        return self._event("function_call_arguments.delta", delta=text)

    def _closing(self, text: str) -> list[Event]:
        return [self._event("function_call_arguments.done", name=self._name, arguments=text)]
