"""The tokens that masks range over, as bytes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from structgen_grammars.tokenizer_spec import TokenizerSpec, byte_tokenizer, rewrite_tokenizer

# Sets of tokens that llguidance allows wholesale when a whole set fits. It has three lengths by default; with more, a
# string that nears its maxLength still has a set that fits. Without `<`, they also fit a string that markup ends.
_STRING_CHARACTER = r'[^"<\\\x00-\x1F\x7F]'
_SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_STRING_CHARACTER}{{1,{length}}}" for length in (4, 7, 10, 14, 20, 30)),
    f"{_STRING_CHARACTER}+",
    r"[a-zA-Z0-9 \x{80}-\x{10FFFF}]+",  # For a grammar's free text, which some other sign ends
]


class Vocabulary:
    """What each token id spells. Immutable and picklable.

    A constraint applies to the tokens' bytes joined together. SentencePiece's "▁" is a space wherever it stands,
    at the start of the output too.
    """

    def __init__(self, spec: TokenizerSpec) -> None:
        self.__setstate__((spec, None))
        _ = self.native  # So that a tokenizer which llguidance cannot read is refused here.

    def __getstate__(self) -> tuple[TokenizerSpec, list[bytes] | None]:
        """A copy gets all that can be sent. llguidance's own tables cannot be, so it builds them on first use."""
        return self._spec, vars(self).get("text_bytes")

    def __setstate__(self, state: tuple[TokenizerSpec, list[bytes] | None]) -> None:
        spec, text_bytes = state
        self._spec = spec
        self.size = spec.size
        self.num_words = (spec.size + 31) // 32
        self.eos_token_ids = spec.eos_token_ids
        self.markup = spec.markup
        self._longer_than: dict[int, NDArray[np.int32]] = {}
        if text_bytes is not None:
            self.text_bytes = text_bytes

    @classmethod
    def from_tokenizer(
        cls, tokenizer: Any, size: int | None = None, eos_token_ids: int | Iterable[int] | None = None
    ) -> Vocabulary:
        """Read a transformers tokenizer. Its own end-of-sequence token serves unless `eos_token_ids` names some."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise ValueError(f"constraints need a tokenizer with a tokenizer.json, and {type(tokenizer)} has none")
        eos_ids = [eos_token_ids] if isinstance(eos_token_ids, int) else list(eos_token_ids or ())
        if not eos_ids and tokenizer.eos_token_id is not None:
            eos_ids = [tokenizer.eos_token_id]
        return cls(rewrite_tokenizer(backend.to_str(), size, eos_ids, tokenizer.all_special_ids))

    @classmethod
    def of_bytes(cls) -> Vocabulary:
        """A vocabulary that needs no model: ids 0 to 255 are the bytes, and 256 ends the sequence."""
        return cls(byte_tokenizer())

    @cached_property
    def native(self) -> LLTokenizer:
        """llguidance's tables."""
        return LLTokenizer(self._spec.json_text, eos_token=list(self.eos_token_ids), slices=_SLICES)

    def is_special(self, token: int) -> bool:
        """Whether the token is a control token or padding, which no text matches."""
        return token in self._spec.control or not 0 <= token < self.size

    def token_bytes(self, token: int) -> bytes:
        """The token's spelling. That of a control token is its name, and padding has none."""
        if self.is_special(token):
            return self._spec.control.get(token, "").encode()
        return self.text_bytes[token]

    def encode(self, text: bytes, *, markup: bool = False) -> list[int]:
        """The tokenizer's own tokens for text in mid-output: no added space, and never a control token.

        Added tokens such as "<tool_call>" are spelt out in pieces, unless `markup` is set.
        """
        if not (markup and self.markup):
            return self.native.tokenize_bytes(text)
        return self.encode_parts(self.split_at_markers(text.decode(errors="surrogateescape"), control=False))

    def encode_parts(self, parts: list[str]) -> list[int]:
        """The tokens for a text that `split_at_markers` has split, with each marker as its own token."""
        tokens = []
        for index, part in enumerate(parts):
            tokens += [self.markers[part]] if index % 2 else self.encode(part.encode(errors="surrogateescape"))
        return tokens

    def split_at_markers(self, text: str, *, control: bool) -> list[str]:
        """The text in parts, of which every second one names a markup token or, with `control`, a control token."""
        return self._marker_patterns[control].split(text)

    def made_of(self, alphabet: Iterable[int]) -> list[int]:
        """The text tokens that have no byte outside the alphabet."""
        foreign = np.ones(256, dtype=np.bool_)
        foreign[list(alphabet)] = False
        joined, starts = self._joined
        unusable = np.logical_or.reduceat(foreign[joined], starts) | (self._lengths == 0)
        return np.flatnonzero(~unusable).tolist()

    def longer_than(self, num_bytes: int) -> NDArray[np.int32]:
        """The mask of the tokens with more bytes than this."""
        num_bytes = min(num_bytes, self._longest)
        if num_bytes not in self._longer_than:
            self._longer_than[num_bytes] = self.mask_of(np.flatnonzero(self._lengths > num_bytes).tolist())
        return self._longer_than[num_bytes]

    def mask_of(self, tokens: Iterable[int]) -> NDArray[np.int32]:
        """The mask that allows just these tokens."""
        bits = np.zeros(self.num_words * 32, dtype=np.bool_)
        bits[np.fromiter(tokens, dtype=np.int64)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def tokens_in(self, mask: NDArray[np.int32]) -> list[int]:
        """The tokens that a mask allows."""
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    @cached_property
    def eos_mask(self) -> NDArray[np.int32]:
        """The mask that allows nothing but the end."""
        return self.mask_of(self.eos_token_ids)

    @cached_property
    def text_bytes(self) -> list[bytes]:
        """The text of each token by id; empty for control tokens."""
        # llguidance reserves the byte 0xFF, which UTF-8 never uses, and decodes its token to nothing.
        texts = [self.native.decode_bytes([token]) or b"\xff" for token in range(self.size)]
        for token in self._spec.control:
            texts[token] = b""
        for token, name in self.markup.items():
            texts[token] = name.encode()
        return texts

    @cached_property
    def markers(self) -> dict[str, int]:
        """The control and markup tokens that a tag may name, by spelling. One that ends the output cannot serve."""
        named = self._spec.control | self.markup
        return {name: token for token, name in named.items() if name and token not in self.eos_token_ids}

    @cached_property
    def fingerprint(self) -> str:
        """Differs between any two vocabularies that could give different masks."""
        return hashlib.sha256(repr(self._spec).encode()).hexdigest()

    @cached_property
    def byte_tokens(self) -> dict[bytes, int]:
        """A token for each byte that has one to itself."""
        return {text: token for token, text in enumerate(self.text_bytes) if len(text) == 1}

    @cached_property
    def _marker_patterns(self) -> list[re.Pattern[str]]:
        markup = [name for name in self.markers if not self.is_special(self.markers[name])]
        longest_first = (sorted(names, key=len, reverse=True) for names in (markup, self.markers))
        return [re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})") for names in longest_first]

    @cached_property
    def _lengths(self) -> NDArray[np.int64]:
        return np.fromiter(map(len, self.text_bytes), dtype=np.int64)

    @cached_property
    def _longest(self) -> int:
        return int(self._lengths.max())

    @cached_property
    def _joined(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """All the tokens' bytes, with one standing in for a token that has none, and where each token starts."""
        sizes = np.maximum(self._lengths, 1)
        joined = np.frombuffer(b"".join(text or b" " for text in self.text_bytes), dtype=np.uint8)
        return joined, np.cumsum(sizes) - sizes
