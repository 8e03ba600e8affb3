"""Finds the tokens that would make a repeat, or leave no way on but a repeat."""

from collections.abc import Callable

from structgen_grammars.errors import GrammarLimitError
from structgen_grammars.jsontext.lexer import BETWEEN, ESCAPE, STRING, WORD
from structgen_grammars.matching.guard.probe import Probe
from structgen_grammars.matching.guard.reader import Frame, State, feed, is_at_risk
from structgen_grammars.matching.guard.tokens import TokenIndex
from structgen_grammars.matching.matcher import Mask

MAX_PROBES = 50_000  # For one question

OUTSIDE_STRINGS = frozenset(bytes([byte]) for byte in b'{}[]:," \t\r\n+-.0123456789eEtrufalsn')
_NEARLY_OUT = 2  # The entry being read, and the one after


class Watch:
    """Watches one JSON value of one output. `written()` is the value's text so far.

    Unless `is_certain`, the text may only look like the schema's value, and is left alone once it does not fit.
    """

    def __init__(
        self, index: TokenIndex, probe: Probe, written: Callable[[], bytes], has_places: bool, is_certain: bool
    ) -> None:
        self._index = index
        self._probe = probe
        self._written = written
        self._has_places = has_places
        self._is_certain = is_certain
        self._used_up: dict[tuple[Frame | None, bytes], tuple[bytes, ...]] = {}
        self._sweeping = index.sweeping if has_places else index.sweeping_keys

    def fits(self) -> bool:
        """Whether the text so far is the beginning of one of the schema's values."""
        return self._is_certain or self._probe.next_bytes(self._written()) is not None

    def is_doomed(self, state: State | None, more: bytes) -> bool:
        """Whether every way on from `state`, which is the state after `more`, makes a repeat."""
        if state is None:
            return self._is_certain or self._probe.reads(self._written() + more)
        if not (self._has_places and _can_run_out(state[0]) and is_at_risk(state)):
            return False
        if self._is_used_up(state):
            return True
        text = self._written() + more
        is_doomed = self._probe.next_bytes(text) is not None and not self._has_way_out(state, text)
        if is_doomed and _is_in_plain_key(state):
            self._used_up[state[0].parent, state[1].begun] = state[0].keys
        return is_doomed

    def _is_used_up(self, state: State) -> bool:
        """Whether this beginning of a key was found doomed in the same object. More keys cannot have cured that."""
        keys = self._used_up.get((state[0].parent, state[1].begun)) if _is_in_plain_key(state) else None
        return keys is not None and state[0].keys[: len(keys)] == keys

    def clear(self, state: State, mask: Mask) -> None:
        """Clear the bits of the tokens after which the output would be doomed."""
        frame, (mode, _) = state
        in_string = mode in (STRING, ESCAPE)
        if self._sweeping.pairs:
            self._try_each(state, self._sweeping.allowed_by(mask), mask)
        is_watched, is_nearly_out = self._alarms(frame)
        if is_watched:
            for begins in (True, False)[: 1 + is_nearly_out]:
                self._try_each(state, self._index.restarts[in_string, begins].allowed_by(mask), mask)
        if in_string:
            if frame.rivals:
                self._follow_strings(state, b"", mask)
        elif is_watched and is_at_risk(state):
            if mode == WORD and self.is_doomed(feed(state, b" "), b" "):
                mask &= self._index.not_blank
            self._follow_marks(state, b"", mask)

    def _alarms(self, innermost: Frame) -> tuple[bool, bool]:
        """Whether a token might do harm beyond the end of the present string, and whether even by a comma."""
        is_watched = is_nearly_out = False
        frame: Frame | None = innermost
        short_keys = self._index.short_keys
        while frame:
            supply = frame.supply if self._has_places else None
            if supply is not None or frame.twins:
                is_watched = True
                is_nearly_out |= bool(frame.twins) or len(frame.keys or frame.values) + _NEARLY_OUT > (supply or 0)
            elif not is_watched:
                is_watched = not short_keys.isdisjoint(frame.keys) or (frame.place.unique and not frame.is_object)
            frame = frame.parent
        return is_watched, is_nearly_out

    def _try_each(self, state: State, texts: list[bytes], mask: Mask) -> None:
        for text in texts:
            if self.is_doomed(feed(state, text), text):
                self._index.forbid(text, mask)

    def _follow_strings(self, state: State, beginning: bytes, mask: Mask) -> None:
        """Look at the tokens that go on from `beginning` as one of the rival strings does."""
        frame, (_, text) = state
        index, can_run_out = self._index, self._has_places and _can_run_out(frame)
        verdicts: dict[bytes, bool] = {}
        for rival in frame.rivals:
            if not (isinstance(rival, bytes) and rival.startswith(text)):
                continue
            rest = rival[len(text) :]
            if not can_run_out:
                if beginning + rest[:-1] in index.endings and self.is_doomed(feed(state, rest), beginning + rest):
                    index.forbid(beginning + rest, mask)
                continue
            reach = length = index.longest_beginning(beginning + rest) - len(beginning)
            while length > 0:  # Whatever is doomed stays so, hence the search from the far end.
                more = rest[:length]
                if more not in verdicts:
                    verdicts[more] = self.is_doomed(feed(state, more), beginning + more)
                if not verdicts[more]:
                    break
                length -= 1
            if length < reach:
                index.forbid(beginning + rest[: length + 1], mask)
            elif reach == len(rest) and (after := feed(state, rest)):
                self._follow_marks(after, beginning + rest, mask)

    def _follow_marks(self, state: State, beginning: bytes, mask: Mask) -> None:
        """The same outside strings, a byte at a time for as long as a repeat is in sight."""
        for byte in self._index.next_bytes(beginning):
            if byte not in OUTSIDE_STRINGS:
                continue
            after, more = feed(state, byte), beginning + byte
            if after is not None and not is_at_risk(after):
                continue
            is_blank = not more.strip() and state[1].mode == BETWEEN
            if not is_blank and self.is_doomed(after, more):
                self._index.forbid(more, mask)
            elif after is not None and (is_blank or self._probe.next_bytes(self._written() + more) is not None):
                (self._follow_strings if after[1].mode == STRING else self._follow_marks)(after, more, mask)

    def _has_way_out(self, state: State, text: bytes) -> bool:
        pending = [(state, text)]
        for _ in range(MAX_PROBES):
            if not pending:
                return False
            state, text = pending.pop()
            options = self._probe.next_bytes(text) or []
            if state[1].mode in (BETWEEN, WORD):  # Whitespace changes no value, so it is taken only where it must be.
                options = [byte for byte in options if byte > ord(" ")] or options[-1:]
            for byte in options:
                if after := feed(state, bytes([byte])):
                    if not is_at_risk(after):
                        return True
                    if not self._is_used_up(after):
                        pending.append((after, text + bytes([byte])))
        raise GrammarLimitError(
            f"finding an item that is not a repeat took too long (limit MAX_PROBES = {MAX_PROBES:,})",
            keyword="uniqueItems",
            hint='Use key_order "schema", or drop uniqueItems.',
        )


def _can_run_out(frame: Frame) -> bool:
    return frame.supply is not None or bool(frame.twins)


def _is_in_plain_key(state: State) -> bool:
    frame, (mode, _) = state
    return mode == STRING and frame.is_object and frame.key is None and not frame.twins
