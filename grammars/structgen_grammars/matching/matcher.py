"""One output's progress through a grammar: the interface that every back end shares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from structgen_grammars.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.int32]


class Matcher(ABC):
    """Tells which tokens may come next. It belongs to one output, and to one thread at a time.

    Any method raises GrammarLimitError if the back end runs out of budget; the matcher is then of no further use.
    This class handles the end-of-sequence tokens, so a back end never sees one.
    """

    # Equal for matchers that take one lock to fill a mask, and so gain nothing from separate threads.
    lock_key: Hashable | None = None
    accepts_in_parallel = False  # Whether `MaskFiller.accept_allowed` takes it.
    remembers = False  # Whether most of its answers come from a table, at next to no cost.
    accepts_quickly = True  # Or else `accept` and `forced_tokens` may cost as much as a slow mask, or wait for one.

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.num_words = vocabulary.num_words
        self._tokens: list[int] = []
        self._num_ends = 0  # End-of-sequence tokens accepted after `_tokens`.

    def fill_mask(self, row: Any) -> None:
        """Set bit t % 32 of word t // 32 for each allowed token t, and clear the rest.

        `row` is int32[at least ceil(vocabulary size / 32)], a numpy array or CPU tensor. Where tokens are forced,
        only the first of them is allowed, so that the text is spelt the same whether or not they are skipped over.
        """
        mask, num_words = np.asarray(row), self.num_words
        if not hasattr(row, "__array__"):
            raise ValueError(f"a mask must be a numpy array or CPU tensor, got {type(row).__name__}")
        if mask.dtype != np.int32 or mask.ndim != 1 or len(mask) < num_words or not mask.flags.writeable:
            raise ValueError(f"a mask must be a writable int32[{num_words}], got {mask.dtype}{list(mask.shape)}")
        words = mask if len(mask) == num_words and mask.flags.c_contiguous else np.empty(num_words, dtype=np.int32)
        if self._num_ends:
            words[:] = self._vocabulary.eos_mask
        else:
            self._fill(words)
        if words is not mask:
            mask[:num_words], mask[num_words:] = words, 0

    def known_mask(self) -> bytes | None:
        """The words that `fill_mask` would write, if they take no work."""
        return None

    def accept_known(self, token: int) -> tuple[list[int], bool] | None:
        """If it takes no work: `accept`, and then what `accept_forced` and `is_finished` give. None changes nothing.

        The list must not be changed.
        """
        return None

    def may_accept(self, token: int) -> bool:
        """A quick look at a text token, which moves nothing and never costs a mask. It may err either way."""
        return True

    def accept(self, token: int) -> bool:
        """Move past the token if its text fits, in the tokenizer's own spelling or not. False changes nothing."""
        token = int(token)
        if token in self._vocabulary.eos_token_ids:
            complete = self.is_complete()
            self._num_ends += complete
            return complete
        if self._num_ends or not 0 <= token < self._vocabulary.size or not self._advance(token):
            return False
        self._tokens.append(token)
        return True

    @abstractmethod
    def is_complete(self) -> bool:
        """Whether the output may end here."""

    def is_finished(self) -> bool:
        """Whether nothing but the end may follow."""
        return self._num_ends > 0 or self._is_exhausted()

    @abstractmethod
    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, never an end-of-sequence token. Changes nothing.

        The last forced bytes are left out where a longer token could take them in. A run of kilobytes comes in
        several parts.
        """

    def accept_forced(self) -> list[int]:
        """Accept and return the forced tokens."""
        tokens = self.forced_tokens()
        for token in tokens:
            self.accept(token)
        return tokens

    def takes_whole(self, text: str) -> bool:
        """Whether the text is a whole output. It uses up the matcher, which must be new.

        A marker's name is read as its token wherever the grammar takes that and, if that fails, as text everywhere.
        """
        parts = self._vocabulary.split_at_markers(text, control=True)
        if self._takes_parts(parts):
            return True
        self.rollback(len(self._tokens))
        return len(parts) > 1 and self._takes_parts([text])

    def _takes_parts(self, parts: list[str]) -> bool:
        vocabulary = self._vocabulary
        for index, part in enumerate(parts):
            if index % 2 and self.accept(vocabulary.markers[part]):
                continue
            data = part.encode(errors="surrogatepass")
            tokens = vocabulary.encode(data)
            if b"".join(map(vocabulary.token_bytes, tokens)) != data or not all(map(self.accept, tokens)):
                return False
        return self.is_complete()

    def rollback(self, num_tokens: int) -> None:
        """Undo the last `num_tokens` accepted tokens."""
        accepted = len(self._tokens) + self._num_ends
        if not 0 <= num_tokens <= accepted:
            raise ValueError(f"cannot roll back {num_tokens} tokens when {accepted} were accepted")
        num_text = max(0, num_tokens - self._num_ends)
        self._num_ends -= num_tokens - num_text
        if num_text:
            del self._tokens[-num_text:]
            self._retreat(num_text)

    def fork(self) -> Self:
        """An independent matcher at the same point."""
        twin = object.__new__(type(self))  # Several times as quick as `copy.copy`, and drafts fork at each guess.
        twin.__dict__ = self.__dict__.copy()
        twin._tokens = self._tokens.copy()
        twin._detach()
        return twin

    def parallel_part(self) -> LLMatcher | None:
        """For MaskFiller: what it can fill a mask from without the GIL, before it calls `finish_mask`."""
        return None

    def finish_accept(self, token: int) -> None:
        """Note an allowed text token that `parallel_part` was moved past."""
        self._tokens.append(token)

    def finish_mask(self, mask: Mask) -> None:  # noqa: B027 - only a matcher with a parallel part needs it
        """Check or amend a mask that was filled from `parallel_part`."""

    @abstractmethod
    def _fill(self, mask: Mask) -> None:
        """Overwrite a contiguous mask of exactly the vocabulary's width."""

    @abstractmethod
    def _advance(self, token: int) -> bool:
        """Move past a token of the vocabulary, or return False and change nothing."""

    @abstractmethod
    def _is_exhausted(self) -> bool:
        """Whether the text is complete and cannot be extended."""

    @abstractmethod
    def _retreat(self, num_tokens: int) -> None:
        """Undo tokens, which are gone from `_tokens` already."""

    @abstractmethod
    def _detach(self) -> None:
        """Stop sharing mutable state with the matcher that this one was copied from."""
