"""Asks the schema's own grammar which bytes may follow a text, without disturbing the output's matcher."""

from collections.abc import Callable
from itertools import compress

from llguidance import LLMatcher

from structgen_grammars.errors import GrammarLimitError


class Probe:
    """`load` gives a matcher of the schema over a vocabulary of bytes. It is not called until there is a question."""

    def __init__(self, load: Callable[[], LLMatcher]) -> None:
        self.load = load
        self._native: LLMatcher | None = None
        self._text = b""

    def next_bytes(self, text: bytes) -> list[int] | None:
        """None if the grammar does not take the text itself."""
        native = self._move_to(text)
        if native is None:
            return None
        allowed = b"" if native.is_stopped() else native.compute_logit_bias()[:256]
        _check(native)
        return list(compress(range(256), allowed))

    def reads(self, text: bytes) -> bool:
        """Whether the text is the beginning of a value, or a whole value and then something else."""
        return self._move_to(text) is not None or (self._native is not None and self._native.is_accepting())

    def takes(self, text: bytes, tokens: list[int]) -> bool | None:
        """Whether the tokens may follow the text. None if the grammar does not take the text itself."""
        native = self._move_to(text)
        return None if native is None else native.validate_tokens(tokens) == len(tokens)

    def _move_to(self, text: bytes) -> LLMatcher | None:
        native = self._native = self._native or self.load()
        kept = len(self._text)
        while not text.startswith(self._text[:kept]):  # Successive questions differ only near their ends.
            kept = max(0, 2 * kept - len(self._text) - 4)
        if kept < len(self._text):
            native.rollback(len(self._text) - kept)
        taken = kept + native.try_consume_tokens(list(text[kept:]))
        self._text = text[:taken]
        _check(native)
        return native if taken == len(text) else None


def _check(native: LLMatcher) -> None:
    if native.is_error():
        raise GrammarLimitError("the grammar is too complex to keep items from repeating", hint="Simplify it.")
