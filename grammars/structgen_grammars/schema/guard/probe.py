"""Asks the schema's own grammar which bytes may follow a text, without disturbing the output's matcher."""

from __future__ import annotations

from collections.abc import Callable

from llguidance import LLMatcher

from structgen_grammars.errors import GrammarLimitError


class Probe:
    """`load` gives a matcher of the schema over a vocabulary of bytes. It is not called until there is a question."""

    def __init__(self, load: Callable[[], LLMatcher]) -> None:
        self._load = load
        self._native: LLMatcher | None = None
        self._text = b""

    def next_bytes(self, text: bytes) -> list[int] | None:
        """None if the grammar does not take the text itself."""
        native = self._native = self._native or self._load()
        kept = len(self._text)
        while not text.startswith(self._text[:kept]):  # Successive questions differ only near their ends.
            kept = max(0, 2 * kept - len(self._text) - 4)
        if kept < len(self._text):
            native.rollback(len(self._text) - kept)
        taken = kept + native.try_consume_tokens(list(text[kept:]))
        self._text = text[:taken]
        allowed = b"" if taken < len(text) or native.is_stopped() else native.compute_logit_bias()[:256]
        if native.is_error():
            raise GrammarLimitError("the grammar is too complex to keep items from repeating", hint="Simplify it.")
        return None if taken < len(text) else [byte for byte, flag in enumerate(allowed) if flag]
