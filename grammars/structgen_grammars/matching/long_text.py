"""Tokens for a long text, a window at a time. The tokenizer holds the GIL, and a schema can force a megabyte."""

from structgen_grammars.vocabulary import Vocabulary

WINDOW_BYTES = 2048


def first_tokens(vocabulary: Vocabulary, text: bytes, before: list[int]) -> list[int]:
    """The first tokens of a text that is longer than a window, after the token `before`, if there is one."""
    tokens, _ = vocabulary.native.tokenize_partial(text[:WINDOW_BYTES], before)
    return tokens[: (len(tokens) + 1) // 2]  # Those near the cut might be spelt otherwise in the whole text.


def encode(vocabulary: Vocabulary, text: bytes) -> list[int]:
    """As `Vocabulary.encode`, for a text of any length."""
    tokens: list[int] = []
    start = 0
    while len(text) - start > WINDOW_BYTES:
        window = vocabulary.encode(text[start : start + WINDOW_BYTES])
        if not (kept := window[: len(window) // 2]):
            break
        tokens += kept
        start += sum(len(vocabulary.token_bytes(token)) for token in kept)
    return tokens + vocabulary.encode(text[start:])
