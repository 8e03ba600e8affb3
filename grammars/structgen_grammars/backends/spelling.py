"""Forced tokens for the engines that only know which bytes are forced."""

from abc import abstractmethod

from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.matching.matcher import Mask, Matcher

MAX_FORCED_BYTES = 1024  # The rest is forced at the next step.


class SpellingMatcher(Matcher):
    """Spells forced bytes as the tokenizer would, up to where an allowed token could reach beyond them."""

    def forced_tokens(self) -> list[int]:
        text = b"" if self.is_complete() else self._forced_bytes()
        if not text:
            return []
        vocabulary, remaining = self._vocabulary, len(text)
        tokens: list[int] = []
        for token in self._spell(text):
            if (self._allowed() & vocabulary.longer_than(remaining)).any() or not self._advance(token):
                break
            tokens.append(token)
            remaining -= len(vocabulary.text_bytes[token])
        if tokens:
            self._retreat(len(tokens))
        return tokens

    def _spell(self, text: bytes) -> list[int]:
        """The tokenizer splits text by what comes before it, so it is shown the last token too."""
        vocabulary, last = self._vocabulary, self._tokens[-1:]
        tokens = vocabulary.encode(b"".join(map(vocabulary.token_bytes, last)) + text, markup=True)
        return tokens[len(last) :] if tokens[: len(last)] == last else vocabulary.encode(text, markup=True)

    def _fill(self, mask: Mask) -> None:
        if forced := self.forced_tokens():
            mask[:] = 0
            mask.view("uint32")[forced[0] // 32] = 1 << forced[0] % 32
            return
        mask[:] = self._allowed()
        if not mask.any():
            raise GrammarLimitError("the vocabulary has no token that can go on with the constraint here")

    @abstractmethod
    def _forced_bytes(self) -> bytes:
        """Bytes that every continuation starts with."""

    @abstractmethod
    def _allowed(self) -> Mask:
        """Every token that fits, however the text is spelt. The caller must not change it."""
