"""Between tokens and text, for documents that have much in common."""

from functools import lru_cache

from structgen_grammars import Vocabulary

_MAX_WORDS = 2048


class Speller:
    """Keeps the tokens of the latest words, since a call to the tokenizer costs more than all the rest of a guess."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens_of = lru_cache(_MAX_WORDS)(vocabulary.encode)  # The lists must not be changed.
        self._text_of = vocabulary.text_bytes.__getitem__
        self._shared: tuple[list[int], bytes] = [], b""

    def text(self, tokens: list[int]) -> bytes:
        return b"".join(map(self._text_of, tokens))

    def shared_text(self, tokens: list[int]) -> bytes:
        """The same for the opening of a prompt, which is mostly that of the last."""
        if tokens != self._shared[0]:
            self._shared = tokens, self.text(tokens)
        return self._shared[1]
