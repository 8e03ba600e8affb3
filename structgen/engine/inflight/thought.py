"""Counts the tokens of an output's thinking."""

from structgen.engine.thinking.markers import Thinking


class ThoughtCounter:
    """`num_tokens` includes the markers' own."""

    def __init__(self, thinking: Thinking) -> None:
        self.num_tokens = 0
        self._thinking = thinking
        self._has_begun = thinking.begun
        self._is_over = False
        self._num_seen = 0
        self._tail = ""

    def push(self, text: str) -> None:
        """Take the text of one token."""
        if self._is_over:
            return
        opener, closer = self._thinking.opener, self._thinking.closer
        self._num_seen += 1
        self._tail += text
        if not self._has_begun:
            self._tail = self._tail.lstrip()
            self._has_begun = self._tail.startswith(opener)
            self._is_over = not (self._has_begun or opener.startswith(self._tail))
        if self._has_begun:
            self.num_tokens = self._num_seen
            self._is_over = closer in self._tail
            self._tail = self._tail[-len(closer) :]
