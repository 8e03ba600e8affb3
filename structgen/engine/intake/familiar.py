"""Telling which requests take less to prepare than the way to a thread and back would."""

from typing import Any

from cachetools import LRUCache

from structgen.engine.intake.split import Item
from structgen.engine.wire.requests import ChatOptions

_MOST_TURNS = 32
_MOST_CHARS = 8192  # Should its opening have been forgotten, a prompt this long takes a few milliseconds.
_MOST_NEW_CHARS = 512
_MOST_KEPT = 64


class FamiliarChats:
    """Those of a job differ only in a short last turn, so `Openings` has the tokens of the rest. For one thread."""

    def __init__(self) -> None:
        self._seen = LRUCache[int, bool](_MOST_KEPT)

    def note(self, items: list[Item], chat: ChatOptions) -> bool:
        """Whether this is one short conversation of plain text, whose earlier turns a recent one had too."""
        item, *others = items
        if others or item.prompt_param != "messages" or chat.tools or chat.template_kwargs:
            return False
        messages: Any = item.prompt
        if not 1 < len(messages) <= _MOST_TURNS:
            return False
        texts = [message.content for message in messages if type(message.content) is str and not message.model_extra]
        if len(texts) < len(messages) or len(texts[-1]) > _MOST_NEW_CHARS or sum(map(len, texts)) > _MOST_CHARS:
            return False
        key = hash((item.cache_salt, *texts[:-1]))
        is_familiar, self._seen[key] = key in self._seen, True
        return is_familiar
