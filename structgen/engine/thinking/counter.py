"""Counts the tokens of an output's thinking."""

from structgen.engine.thinking.markers import Thinking


class ThoughtCounter:
    """`num_tokens` includes the markers' own, and `num_inside` is of those after the opener."""

    def __init__(self, thinking: Thinking) -> None:
        self.num_tokens = 0
        self.num_inside = 0
        self.has_begun = thinking.begun
        self.is_over = False
        self._thinking = thinking
        self._num_seen = 0
        self._tail = ""

    def push(self, text: str) -> None:
        """Take the text of one token."""
        if self.is_over:
            return
        opener, closer = self._thinking.opener, self._thinking.closer
        self._num_seen += 1
        self.num_inside += self.has_begun
        self._tail += text
        if not self.has_begun:
            self._tail = self._tail.lstrip()
            self.has_begun = self._tail.startswith(opener)
            self.is_over = not (self.has_begun or opener.startswith(self._tail))
        if self.has_begun:
            self.num_tokens = self._num_seen
            self.is_over = closer in self._tail
            self._tail = self._tail[-len(closer) :]
