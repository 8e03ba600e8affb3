"""Turning output tokens into text one at a time, byte for byte.

The text is the tokens' bytes and nothing else: no space is tidied away, so it continues the prompt and is
exactly what a grammar's matcher saw.
"""

from codecs import utf_8_decode
from collections.abc import Container

from structgen_grammars import Vocabulary


class Detokenizer:
    """The decoding state of one output: the bytes of a character that is not yet whole."""

    __slots__ = ("_constrained", "_partial", "_shown", "_skip_special", "_vocabulary")

    def __init__(
        self, vocabulary: Vocabulary, *, skip_special: bool, constrained: bool, shown: Container[int] = ()
    ) -> None:
        self._shown = shown
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._constrained = constrained
        self._partial = b""

    def push(self, token_id: int, *, is_stop_token: bool = False) -> str:
        """The characters that this token completes."""
        if not self._vocabulary.is_special(token_id):
            data = self._vocabulary.text_bytes[token_id]
            if not self._partial and data.isascii():
                return data.decode()
        elif self._skip_special and token_id not in self._shown:
            # A special token inside constrained output is there because the grammar spells it.
            spelt = self._constrained and not is_stop_token and token_id not in self._vocabulary.eos_token_ids
            if not spelt:
                return ""
        data = self._partial + self._vocabulary.token_bytes(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """What stands for a character that the end cut in two: U+FFFD, unless a grammar had no such character."""
        partial, self._partial = self._partial, b""
        return "" if self._constrained else partial.decode("utf-8", "replace")
