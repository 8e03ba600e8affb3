"""Masks by llguidance: an Earley parser over a lazily built lexer. Its grammars are Lark text."""

import os
import threading
from collections.abc import Hashable
from ctypes import addressof, c_char
from weakref import WeakKeyDictionary

from llguidance import LLMatcher, LLParserLimits

from structgen_grammars.errors import GrammarError, GrammarLimitError, UnsatisfiableSchemaError, UnsupportedSchemaError
from structgen_grammars.matching.long_text import WINDOW_BYTES, first_tokens
from structgen_grammars.matching.matcher import Mask, Matcher
from structgen_grammars.vocabulary import Vocabulary

_LIMITS = LLParserLimits(
    max_items_in_row=50_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=1_000_000,
    max_lexer_states=250_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
NO_FORCING = '%llguidance {"no_forcing": true}\n'  # As a grammar's first line
_LIMIT_WORDS = ("too many", "too big", "too large", "too complex", "too deep", "fuel", "limit", "max is", "u16::max")

# Copies of one LLMatcher share its lexer, which stays warm but has a lock and only ever grows. So a busy grammar
# keeps a few originals, for masks to be filled in parallel, and replaces each after it has been copied often.
_NUM_ORIGINALS = min(8, (os.cpu_count() or 1) // 2 or 1)
_COPIES_IN_A_ROW = 4
_COPIES_PER_ORIGINAL = 1024
_MAX_REPLICATED_CHARS = 20_000  # A longer program takes too long to load again.


# Compiling in one process loads a grammar right after trying it out, which need not parse it twice.
_last_tried: WeakKeyDictionary[Vocabulary, tuple[str, LLMatcher]] = WeakKeyDictionary()


def try_out(lark: str, vocabulary: Vocabulary) -> None:
    """Check that llguidance takes the grammar and can begin to match it, so that loading it cannot fail later."""
    original = LLMatcher(vocabulary.native, lark, log_level=0, limits=_LIMITS)
    original.consume_tokens([])
    native = original.deep_copy()
    native.consume_tokens(native.compute_ff_tokens())
    if not native.is_stopped():
        native.compute_bitmask()
    if native.is_error():
        raise _refusal(native)
    _last_tried[vocabulary] = (lark, original)


class LarkProgram:
    """A Lark grammar, ready to give out matchers."""

    def __init__(self, lark: str, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.size_bytes = 300_000 + 100 * len(lark)  # llguidance does not say; a small schema in use holds this.
        self.forces = not lark.startswith(NO_FORCING)
        self._lark = lark
        tried, original = _last_tried.pop(vocabulary, (None, None))
        self._originals = {0: original if original and tried == lark else self.load()}
        self._num_copies = 0
        self._lock = threading.Lock()

    def load(self) -> LLMatcher:
        """A native matcher that shares nothing with any other."""
        native = LLMatcher(self.vocabulary.native, self._lark, log_level=0, limits=_LIMITS)
        if not native.consume_tokens([]):  # This also notices a grammar that only the empty text matches.
            raise _refusal(native)
        return native

    def forget_originals(self) -> None:
        """Give later matchers a new lexer, since a shared one has run out of budget."""
        with self._lock:
            self._originals.clear()

    def matcher(self) -> Matcher:
        """A matcher at the start of the output."""
        return LarkMatcher(self, *self.copy())

    def copy(self) -> tuple[LLMatcher, Hashable]:
        """A native matcher at the start of the output, and a key for the lexer that it shares with others."""
        with self._lock:
            index = 0
            if len(self._lark) <= _MAX_REPLICATED_CHARS:
                index = self._num_copies // _COPIES_IN_A_ROW % _NUM_ORIGINALS
            self._num_copies += 1
            if self._num_copies % (_COPIES_PER_ORIGINAL * _NUM_ORIGINALS) == 0:
                self._originals.clear()
            if index not in self._originals:
                self._originals[index] = self.load()
            return self._originals[index].deep_copy(), (id(self), index)


class LarkMatcher(Matcher):
    """Wraps an LLMatcher, which reports failure by a state and never by an exception.

    llguidance tokenizes all of a forced run for each mask inside it. So in a long run it is only told the tokens.
    """

    accepts_in_parallel = True

    def __init__(self, program: LarkProgram, native: LLMatcher, lock_key: Hashable) -> None:
        super().__init__(program.vocabulary)
        self.lock_key = lock_key
        self._program = program
        self._native = native
        self._num_replayed = -1  # How many tokens there were when it last took a lexer of its own
        self._in_long_run = False  # As of the last look at what is forced.

    def is_complete(self) -> bool:
        return self._native.is_accepting() or (self._recover() and self.is_complete())

    def may_accept(self, token: int) -> bool:
        return self._native.validate_tokens([token]) == 1

    def forced_tokens(self) -> list[int]:
        text = self._native.compute_ff_bytes() if self._program.forces else b""
        tokens = first_tokens(self._vocabulary, text, self._tokens[-1:]) if len(text) > WINDOW_BYTES else []
        self._in_long_run, self.accepts_in_parallel = bool(tokens), not tokens
        return tokens or self._native.compute_ff_tokens() or (self.forced_tokens() if self._recover() else [])

    def accept_forced(self) -> list[int]:
        tokens = self.forced_tokens()
        if tokens:
            while not self._native.consume_tokens(tokens):
                self._recover()
            self._tokens += tokens
        return tokens

    def parallel_part(self) -> LLMatcher | None:
        return None if self._num_ends or self._in_long_run else self._native

    def finish_mask(self, mask: Mask) -> None:
        if self._recover():
            self._fill(mask)

    def _fill(self, mask: Mask) -> None:
        if self._in_long_run and (forced := self.forced_tokens()):
            mask[:] = self._vocabulary.mask_of(forced[:1])
        else:
            self._native.unsafe_compute_mask_ptr(addressof(c_char.from_buffer(mask.data)), mask.nbytes)
        self.finish_mask(mask)

    def _advance(self, token: int) -> bool:
        if self._native.try_consume_tokens([token]) == 1:
            return True
        if not (self._native.is_stopped() or self._in_long_run):
            self._native.compute_bitmask()  # A lexer out of fuel refuses every token, and only a mask says why.
        return self._recover() and self._advance(token)

    def _is_exhausted(self) -> bool:
        return self._native.is_stopped() and (not self._recover() or self._is_exhausted())

    def _retreat(self, num_tokens: int) -> None:
        self._native.rollback(num_tokens)
        self._recover()

    def _detach(self) -> None:
        self._native = self._native.deep_copy()

    def _recover(self) -> bool:
        """Return False if nothing failed. Other outputs, or this long one, may have used a lexer up: try a new one."""
        if not self._native.is_error():
            return False
        if len(self._tokens) == self._num_replayed:
            raise GrammarLimitError(
                f"the grammar is too complex to match here ({_message(self._native)})", hint="Simplify the constraint."
            )
        self._num_replayed, self.lock_key = len(self._tokens), object()
        self._program.forget_originals()
        self._native = self._program.load()
        self._native.consume_tokens(self._tokens)
        return True


def _message(native: LLMatcher) -> str:
    return native.get_error().removesuffix("<non-verbose/>").strip().partition("\n")[0][:300]


def _refusal(native: LLMatcher) -> GrammarError:
    message = _message(native)
    if "unsatisfiable" in message.lower() or "NoExtension" in message:
        return UnsatisfiableSchemaError(f"no text that the vocabulary can spell satisfies the constraint ({message})")
    if any(words in message.lower() for words in _LIMIT_WORDS):
        return GrammarLimitError(f"the constraint is too large for llguidance: {message}", hint="Simplify it.")
    return UnsupportedSchemaError(f"llguidance cannot enforce the constraint: {message}")
