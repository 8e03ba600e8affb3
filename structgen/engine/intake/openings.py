"""Tokenizing only the end of a prompt that opens as a recent one did, as the prompts of one job do."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

from cachetools import LRUCache

from structgen.engine.intake.windows import Begins, encode_window

_KEY_CHARS = 256
_MOST_CHARS = 1 << 18  # Of all the prompts that are kept. Each of their tokens takes about a hundred bytes.
_OVERLAP_TOKENS = 24
_AGREEING_TOKENS = _OVERLAP_TOKENS // 3
_LEAST_WORDS = 3  # In the overlap. How one long word or run of spaces begins may depend on how it ends.


class _Prompt(NamedTuple):
    text: str
    ids: list[int]
    begins: Begins


class Openings:
    """Remembers a prompt for each opening. Threads may share one.

    As with the windows of a long text, the old tokens and the new are joined in the middle of an overlap, and only if
    they agree there.
    """

    def __init__(self, backend: Any, shared_ints: Callable[[list[int]], list[int]] = list) -> None:
        """`shared_ints` gives equal ids, as objects that other prompts have too."""
        self._shared_ints = shared_ints
        self._backend = backend
        self._known = LRUCache[tuple[str, str], _Prompt](_MOST_CHARS, lambda prompt: len(prompt.text))
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str) -> list[int]:
        """The ids of a text, with no special token added. Prompts share nothing unless their salts are equal."""
        key = salt, text[:_KEY_CHARS]
        with self._lock:
            known = self._known.get(key)
        if known and (joined := self._continued(known, text)):
            return joined
        ids, begins = encode_window(self._backend, text, 0, len(text))
        ids = self._shared_ints(ids)
        if _KEY_CHARS < len(text) <= _MOST_CHARS:
            with self._lock:
                self._known[key] = _Prompt(text, ids.copy(), begins)
        return ids

    def _continued(self, known: _Prompt, text: str) -> list[int] | None:
        shared = bisect_left(range(len(known.text)), True, key=lambda at: not text.startswith(known.text[: at + 1]))
        first = bisect_right(known.begins, shared) - 1 - _OVERLAP_TOKENS
        # Where less than half is shared, the next prompt is likelier to be like this one than like the known one.
        if first <= 0 or 2 * shared < len(text):
            return None
        start = known.begins[first]
        if len(text[start:shared].split()) < _LEAST_WORDS:
            return None
        ids, begins = encode_window(self._backend, text, start, len(text))
        # A character may have several tokens.
        joint = bisect_left(known.begins, known.begins[first + _AGREEING_TOKENS])
        found = bisect_left(begins, known.begins[joint] - start)
        is_aligned = found < len(ids) and start + begins[found] == known.begins[joint]
        agrees = is_aligned and ids[found : found + _AGREEING_TOKENS] == known.ids[joint : joint + _AGREEING_TOKENS]
        return known.ids[:joint] + self._shared_ints(ids[found:]) if agrees else None
