"""`watch`, for a styled value. JSON inside an element is left to `Watch` itself."""

import re
from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

from cachetools import cached

from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.jsontext import lexer
from structgen_grammars.matching.guard import reader
from structgen_grammars.matching.guard.styled_reader import (
    ENDED,
    KEY,
    MARKUP,
    SKIPPED,
    STRING,
    TAIL,
    StyledReader,
    StyledState,
)
from structgen_grammars.matching.guard.tokens import Tokens, token_index
from structgen_grammars.matching.guard.watch import MAX_PROBES, Watch
from structgen_grammars.matching.matcher import Mask
from structgen_grammars.vocabulary import Vocabulary

# The tokens that can end one entry and begin another: in markup, elsewhere, and from inside a string in quotes. The
# last are those of them that may also end the other entry.
_AFTER_ELEMENT, _AFTER_VALUE, _AFTER_QUOTE, _PAST_NEXT = rb">\s*<", rb",", rb"['\"].*,", rb"['\"].*,.*[^\s\w]"


class StyledWatch:
    """Watches one value of one output. `json` watches it too, and its probe is of the value's own rules.

    A run of elements has no end mark, so `<` may open a further one or the text after them. Hence `next_bytes`, which
    says what the whole constraint lets follow some more text.
    """

    def __init__(
        self,
        styled: StyledReader,
        vocabulary: Vocabulary,
        markers: list[int],
        json: Watch,
        next_bytes: Callable[[bytes], list[int] | None],
    ) -> None:
        self._feed, self._risky_bytes = styled.feed, styled.risky_bytes
        self._is_markup = styled.style.is_markup
        self._index = token_index(vocabulary)
        self._vocabulary = vocabulary
        self._markers = [(token, vocabulary.token_bytes(token)) for token in markers]
        self._json = json
        self._next_bytes = next_bytes
        self.fits = json.fits

    def is_doomed(self, state: StyledState | None, more: bytes) -> bool:
        """Whether every way on from `state`, which is the state after `more`, makes a repeat."""
        if state is None or state.inner:
            return self._json.is_doomed(state and state.inner, more)
        if not (self._is_at_risk(state) and self._can_run_out(state)):
            return False
        return self._next_bytes(more) is not None and not self._has_way_out(state, more) and self.fits()

    def clear(self, state: StyledState, mask: Mask) -> None:
        """Clear the bits of the tokens after which the output would be doomed."""
        if state.inner:
            self._json.clear(state.inner, mask)
        is_at_risk = self._is_at_risk(state)
        leap = _AFTER_ELEMENT if self._is_markup else _AFTER_VALUE
        if state.mode in (STRING, SKIPPED) and not (state.pending or is_at_risk):
            if not state.place.quote:
                return
            leap = _AFTER_QUOTE if _may_run_out(state.json[0]) else _PAST_NEXT
        for token, text in self._markers:
            if mask[token >> 5] >> (token & 31) & 1 and self.is_doomed(self._feed(state, text), text):
                mask.view("uint32")[token >> 5] ^= 1 << (token & 31)
        for text in _leaping_tokens(self._vocabulary)(leap).allowed_by(mask):
            if self.is_doomed(self._feed(state, text), text):
                self._index.forbid(text, mask)
        if is_at_risk:
            self._follow(state, b"", mask)

    def _follow(self, state: StyledState, beginning: bytes, mask: Mask) -> None:
        """Look at the tokens that go on from `beginning`, a byte at a time for as long as a repeat is in sight."""
        index = self._index
        codes = self._risky_bytes(state) if state.mode in (KEY, STRING) else self._next_bytes(beginning)
        for code in range(256) if codes is None else codes:
            more = beginning + bytes([code])
            if beginning and index.longest_beginning(more) < len(more):
                continue
            after = self._feed(state, more[-1:])
            if after is not state and self.is_doomed(after, more):
                index.forbid(more, mask)
            elif after and self._is_at_risk(after) and (after.json is not state.json or index.next_bytes(more)):
                self._follow(after, more, mask)  # Whitespace that changes nothing matters only in a token with more.

    def _is_at_risk(self, state: StyledState) -> bool:
        """Whether the text could still become a repeat, with the entry that is open or the one that may open next."""
        frame = state.json[0]
        if self._is_markup and state.mode == MARKUP and (frame.keys or (frame.values and frame.place.unique)):
            return True
        return state.mode != ENDED and reader.is_at_risk(state.json)

    def _can_run_out(self, state: StyledState) -> bool:
        frame = state.json[0]
        if frame.twins or frame.supply is None:
            return bool(frame.twins)
        if state.mode not in (MARKUP, TAIL) or state.json[1].mode == lexer.WORD:
            return True
        is_begun = bool(state.pending) or frame.is_waiting
        return is_begun and len(frame.keys or frame.values) >= frame.supply

    def _has_way_out(self, state: StyledState, more: bytes) -> bool:
        pending = [(state, more)]
        for _ in range(MAX_PROBES):
            if not pending:
                return False
            state, more = pending.pop()
            options = self._next_bytes(more) or []
            if state.json[1].mode in (lexer.BETWEEN, lexer.WORD):  # Whitespace is taken only where it must be.
                options = [code for code in options if code > ord(" ")] or options[-1:]
            for code in options:
                if after := self._feed(state, bytes([code])):
                    if not (self._is_at_risk(after) and self._can_run_out(after)):
                        return True
                    pending.append((after, more + bytes([code])))
        cause = f"finding an entry that is not a repeat took too long (limit MAX_PROBES = {MAX_PROBES:,})"
        raise GrammarLimitError(cause, keyword="uniqueItems", hint='Use key_order "schema", or drop uniqueItems.')


def _may_run_out(frame: reader.Frame | None) -> bool:
    """Whether this array or object, or one around it, could be stranded by a comma."""
    while frame and frame.supply is None and not frame.twins:
        frame = frame.parent
    return frame is not None


@cached(WeakKeyDictionary(), key=lambda vocabulary: vocabulary)
def _leaping_tokens(vocabulary: Vocabulary) -> Callable[[bytes], Tokens]:
    """Gives the tokens that hold a pattern."""
    texts = [pair for pair in enumerate(vocabulary.text_bytes) if b"," in pair[1] or b"<" in pair[1]]
    return cache(lambda pattern: Tokens([pair for pair in texts if re.search(pattern, pair[1], re.DOTALL)]))
