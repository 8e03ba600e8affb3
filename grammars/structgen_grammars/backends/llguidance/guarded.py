"""A Lark matcher with the schemas' guard beside it, which keeps keys and unique items from repeating."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher

from structgen_grammars.backends.llguidance.locator import for_bytes, may_begin, probe_vocabulary
from structgen_grammars.backends.llguidance.program import LarkMatcher, LarkProgram
from structgen_grammars.matching.guard import reader
from structgen_grammars.matching.guard.plan import GuardPlan
from structgen_grammars.matching.guard.probe import Probe
from structgen_grammars.matching.guard.styled_reader import ENDED, StyledReader
from structgen_grammars.matching.guard.styled_watch import StyledWatch
from structgen_grammars.matching.guard.tokens import token_index
from structgen_grammars.matching.guard.watch import Watch
from structgen_grammars.matching.matcher import Mask, Matcher
from structgen_grammars.schema.compile import StyleNotes
from structgen_grammars.schema.styles.table import STYLES
from structgen_grammars.vocabulary import Vocabulary

_OPENING = re.compile(rb"[{\[]")
_RECENT = 128  # Readings are kept for so many tokens, and before those for one token in so many.

_SpanReading = tuple[int, int, Any]  # A span, where in the output its value starts, and its reader's state


@dataclass
class GuardedSpan:
    """A place for a guarded value: after the text `opener`, or with None as the whole output."""

    opener: bytes | None
    rule: str
    plan: GuardPlan
    lark: str  # The schema's grammar on its own
    style: StyleNotes | None = None

    @cached_property
    def styled(self) -> StyledReader | None:
        return StyledReader(STYLES[self.style["name"]], self.plan, self.style["json_keys"]) if self.style else None

    @cached_property
    def start(self) -> Any:
        return self.styled.start if self.styled else reader.start(reader.load_plan(self.plan))

    @cached_property
    def byte_program(self) -> LarkProgram:
        return LarkProgram(for_bytes(self.lark), probe_vocabulary())


class GuardedProgram(LarkProgram):
    """No span begins until the output has passed `marker`. `locator` is the grammar that tells where one does."""

    def __init__(
        self, lark: str, vocabulary: Vocabulary, spans: list[GuardedSpan], marker: str | None, locator: str
    ) -> None:
        super().__init__(lark, vocabulary)
        self.size_bytes *= 1 + any(span.plan or span.opener is not None for span in spans)  # For the byte matchers
        self.spans = spans
        self.styled_spans = [(index, span) for index, span in enumerate(spans) if span.style]
        self.marker = (marker or "").encode()
        self.size_bytes += 100 * len(locator)
        self.index = token_index(vocabulary)
        self._locator_lark = locator

    @cached_property
    def locator(self) -> LarkProgram:
        return LarkProgram(for_bytes(self._locator_lark), probe_vocabulary())

    def matcher(self) -> Matcher:
        return GuardedMatcher(self, *self.copy())


class GuardedMatcher(LarkMatcher):
    """Forced tokens are not checked for repeats: the guard has already made sure that a valid way on exists."""

    _program: GuardedProgram

    def __init__(self, program: GuardedProgram, native: LLMatcher, lock_key: Hashable) -> None:
        super().__init__(program, native, lock_key)
        self._text = bytearray()
        self._watches: dict[tuple[int, int], Watch | StyledWatch] = {}
        self._locator = Probe(lambda: program.locator.copy()[0])
        first = program.spans[0]
        self._is_whole = first.opener is None and not program.marker
        # The readings, and the length of the text, before each token and after the last. Each reading of a unique
        # list holds all its items, so most old ones are dropped, and read again after a long rollback.
        self._history: list[tuple[tuple[_SpanReading, ...], int]] = [(((0, 0, first.start),) * self._is_whole, 0)]
        self._num_thinned = 0

    def accept_forced(self) -> list[int]:
        tokens = super().accept_forced()
        for token in tokens:
            self._pass_over(token)
        return tokens

    def finish_accept(self, token: int) -> None:
        super().finish_accept(token)
        self._pass_over(token)

    def finish_mask(self, mask: Mask) -> None:
        super().finish_mask(mask)
        for span, offset, state in self._history[-1][0]:
            (self._watches.get((span, offset)) or self._watch(span, offset)).clear(state, mask)

    def _advance(self, token: int) -> bool:
        data = self._vocabulary.token_bytes(token)
        readings = self._read(data, check=True)
        if readings is None or not super()._advance(token):
            return False
        self._record(readings, data)
        return True

    def _retreat(self, num_tokens: int) -> None:
        super()._retreat(num_tokens)
        kept = len(self._tokens)
        if kept < self._num_thinned:
            kept = self._num_thinned = kept - kept % _RECENT
        del self._history[kept + 1 :]
        del self._text[self._history[-1][1] :]
        for token in self._tokens[kept:]:
            self._pass_over(token)

    def _detach(self) -> None:
        super()._detach()
        self._text, self._history, self._watches = self._text.copy(), self._history.copy(), {}
        self._locator = Probe(self._locator.load)

    def _pass_over(self, token: int) -> None:
        data = self._vocabulary.token_bytes(token)
        self._record(self._read(data, check=False) or (), data)

    def _read(self, data: bytes, check: bool) -> tuple[_SpanReading, ...] | None:
        """The readings after more text, or None if one of them is doomed by it."""
        readings: list[_SpanReading] = []
        for span, offset, state in self._history[-1][0]:
            if styled := self._program.spans[span].styled:
                onward = styled.feed(state, data)
                if check and self._watch(span, offset).is_doomed(onward, data):
                    return None
                if onward and onward.mode != ENDED:
                    readings.append((span, offset, onward))
                continue
            after = reader.feed(state, data)
            if (
                check
                and (after is None or after[0].rivals or after[0].twins)
                and self._watch(span, offset).is_doomed(after, data)
            ):
                return None
            if after and not reader.has_ended(after):
                readings.append((span, offset, after))
        if self._is_whole:
            return tuple(readings)
        in_json = [reading for reading in readings if not self._program.spans[reading[0]].style]
        in_style = [reading for reading in readings if self._program.spans[reading[0]].style]
        return (*self._with_new_readings(in_json, data), *in_style, *self._new_styled_readings(in_style, data))

    def _new_styled_readings(self, others: list[_SpanReading], data: bytes) -> Iterator[_SpanReading]:
        """Begin to read just after a styled span's opener."""
        for index, span in self._program.styled_spans:
            assert span.styled
            opener = span.opener or b""
            if not opener and any(other[0] == index for other in others):
                continue
            recent = bytes(self._text[max(0, len(self._text) - len(opener)) :])
            for at in range(len(data)):
                if data[at] in span.styled.first_bytes and (recent + data[:at]).endswith(opener):
                    state = span.styled.feed(span.start, data[at:])
                    if state and state.mode != ENDED and self._may_begin(span, bytes(self._text) + data[:at]):
                        yield index, len(self._text) + at, state
                        break

    def _with_new_readings(self, readings: list[_SpanReading], data: bytes) -> tuple[_SpanReading, ...]:
        """Begin to read where an array or object follows a span's opener, unless that is inside another value."""
        for found in _OPENING.finditer(data):
            before = bytes(self._text) + data[: found.start()]
            spans = self._spans_after(before)
            if spans and not any(self._watch(span, offset).fits() for span, offset, _ in readings):
                spans = [span for span in spans if self._may_begin(self._program.spans[span], before)]
                states = ((span, reader.feed(self._program.spans[span].start, data[found.start() :])) for span in spans)
                readings = [
                    (span, len(before), state) for span, state in states if state and not reader.has_ended(state)
                ]
                if readings:
                    self._watches.clear()
                    break
        return tuple(readings)

    def _may_begin(self, span: GuardedSpan, before: bytes) -> bool:
        return span.opener is None or may_begin(self._locator, before, span.rule)

    def _spans_after(self, before: bytes) -> list[int]:
        marker = self._program.marker
        if marker not in before:
            return []
        before = before.partition(marker)[2] if marker else before
        openers = ((index, span.opener) for index, span in enumerate(self._program.spans) if not span.style)
        return [span for span, opener in openers if (not before.strip() if opener is None else before.endswith(opener))]

    def _record(self, readings: tuple[_SpanReading, ...], data: bytes) -> None:
        self._text += data
        self._history.append((readings, len(self._text)))
        if len(self._history) > self._num_thinned + _RECENT:
            if self._num_thinned % _RECENT:
                self._history[self._num_thinned] = ((), 0)
            self._num_thinned += 1

    def _watch(self, index: int, offset: int) -> Any:
        if (index, offset) not in self._watches:
            span, text = self._program.spans[index], self._text
            probe = Probe(lambda: span.byte_program.copy()[0])
            watch = Watch(
                self._program.index, probe, lambda: bytes(text[offset:]), bool(span.plan), span.opener is None
            )
            self._watches[index, offset] = watch
            if span.styled and span.style:
                whole, start = (probe, offset) if span.opener is None else (self._locator, 0)
                self._watches[index, offset] = StyledWatch(
                    span.styled,
                    self._vocabulary,
                    span.style["tokens"],
                    watch,
                    lambda more: whole.next_bytes(bytes(text[start:]) + more),
                )
        return self._watches[index, offset]
