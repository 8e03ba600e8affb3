"""Telling which requests take less to prepare than the way to a thread and back would."""

from collections.abc import Callable
from typing import Any

from cachetools import LRUCache

from structgen.engine.intake.split import Item
from structgen.engine.wire.requests import ChatOptions, Message

_MOST_TURNS = 32
_MOST_CHARS = 8192  # Should its opening have been forgotten, a prompt this long takes a few milliseconds.
_MOST_NEW_CHARS = 512
_MOST_KEPT = 64


class FamiliarChats:
    """Those of a job differ only in a short ending, so `Openings` has the tokens of the rest. For one thread."""

    def __init__(self, reuses_opening: Callable[[list[Message]], bool]) -> None:
        self._reuses_opening = reuses_opening
        self._last_turns = LRUCache[int, str](_MOST_KEPT)  # By the hash of the earlier ones.

    def note(self, items: list[Item], chat: ChatOptions) -> bool:
        """Whether this is one short conversation of plain text, and a recent one had all but its end."""
        item, *others = items
        if others or item.prompt_param != "messages" or chat.tools or chat.template_kwargs:
            return False
        messages: Any = item.prompt
        if len(messages) > _MOST_TURNS:
            return False
        texts = [message.content for message in messages if type(message.content) is str and not message.model_extra]
        if len(texts) < len(messages) or sum(map(len, texts)) > _MOST_CHARS:
            return False
        key = hash((item.cache_salt, *texts[:-1]))
        known, self._last_turns[key] = self._last_turns.get(key), texts[-1]
        return known is not None and known.startswith(texts[-1][:-_MOST_NEW_CHARS]) and self._reuses_opening(messages)
