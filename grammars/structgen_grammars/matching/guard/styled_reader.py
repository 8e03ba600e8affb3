"""Follows a styled text by turning it into JSON for `reader`, as it arrives. It relies on the grammar for syntax."""

from collections.abc import Mapping
from typing import NamedTuple

from structgen_grammars.jsontext import lexer
from structgen_grammars.jsontext.strings import quoted
from structgen_grammars.matching.guard import reader
from structgen_grammars.matching.guard.plan import GuardPlan
from structgen_grammars.matching.guard.watch import OUTSIDE_STRINGS
from structgen_grammars.matching.styled_literals import BEFORE_CALL, Place
from structgen_grammars.schema.styles.table import BLANKS, Style, pieces

# Where a text ends: between values, in a key, in the rest of an opening, in a string, in a number or literal, in an
# element whose value is compared with no other, or past the end.
MARKUP, KEY, TAIL, STRING, WORD, SKIPPED, ENDED = range(7)

_BLANKS = BLANKS.encode()


class StyledState(NamedTuple):
    json: reader.State
    mode: int = MARKUP
    pending: bytes = b""  # What may be the beginning of a marker
    inner: reader.State | None = None  # In a skipped element that holds JSON, the reading of that
    place: Place = BEFORE_CALL  # In a call


class StyledReader:
    """`json_keys` says of each key, and under "" of all others, whether a value that opens with a bracket is JSON."""

    def __init__(self, style: Style, plan: GuardPlan, json_keys: Mapping[str, bool]) -> None:
        self.style = style
        self._json_keys = {quoted(key): is_json for key, is_json in json_keys.items()}
        self._closing = style.closing.encode()
        self._leads = {True: style.lead.encode(), False: pieces(style.item)[0].encode()}
        self._key_end = pieces(style.opening)[2][0].encode() if style.is_markup else b"=" if style.is_call else b":"
        self._tail = pieces(style.opening)[-1].encode()
        self._types = {kind: name.encode() + self._tail for kind, name in style.types.items()}
        for index, place in enumerate(plan := list(plan)):
            if style.item or not index:
                plan[index] = place | {"members": {style.spell_key(key): to for key, to in place["members"].items()}}
        start = reader.start(reader.load_plan(plan))
        self.start = StyledState(reader.feed(start, b"{" * style.is_markup) or start)
        self.first_bytes = b"(" if style.is_call else _BLANKS + (self._leads[True][:1] or b"[{")

    def feed(self, state: StyledState, data: bytes) -> StyledState | None:
        """The state after more text, or None if that completes a repeat."""
        if self.style.is_call:
            return state if state.mode == ENDED else _in_call(state, data)
        if state.mode in (STRING, SKIPPED) and not (state.pending or state.inner or self._closing[0] in data):
            return state if state.mode == SKIPPED else _write(state, _escaped(data), STRING)
        for at in range(len(data)):
            if state.mode == ENDED:
                break
            if (after := self._step(state, data[at : at + 1])) is None:
                return None
            state = after
        return state

    def risky_bytes(self, state: StyledState) -> set[int]:
        """In a key or string, the bytes that may go on as a rival does, or end it."""
        (frame, (_, begun)), reach = state.json, 2 * len(state.pending) + 2
        rivals = (rival for rival in frame.rivals if isinstance(rival, bytes) and rival.startswith(begun))
        codes = {code for rival in rivals for code in rival[len(begun) : len(begun) + reach]}
        if state.mode == KEY:
            return codes.union(self._key_end, b"" if self.style.is_markup else _BLANKS)
        if self.style.is_call:
            return codes.union(b"'\"\\", _BLANKS)
        return codes.union(self._closing[:1], self._closing[len(state.pending) :][:1])

    def _step(self, state: StyledState, byte: bytes) -> StyledState | None:
        if state.mode == MARKUP:
            return self._between_elements(state, byte) if self.style.is_markup else self._between_values(state, byte)
        if state.mode == TAIL:
            return self._in_opening(state, byte)
        if state.mode != KEY:
            return self._in_value(state, byte)
        if byte == self._key_end:
            after = _write(state, b'":', MARKUP)
            return self._in_opening(after, byte) if after and self.style.is_markup else after
        if byte in _BLANKS and not self.style.is_markup:  # It may be the gap before a colon.
            return state._replace(pending=state.pending + byte)
        return _write(state, _escaped(state.pending + byte), KEY)

    def _between_elements(self, state: StyledState, byte: bytes) -> StyledState | None:
        if not state.pending and byte in _BLANKS:
            return state
        frame, text = state.json[0], state.pending + byte
        lead = self._leads[frame.is_object]
        closing = self._closing if frame.parent and frame.parent.parent else b""
        if text == lead:
            return _write(
                state, b"," * (not frame.is_waiting) + b'"' * frame.is_object, KEY if frame.is_object else TAIL
            )
        if text == closing:
            return _write(state, b"}" if frame.is_object else b"]", MARKUP)
        return StyledState(state.json, MARKUP if lead.startswith(text) or closing.startswith(text) else ENDED, text)

    def _between_values(self, state: StyledState, byte: bytes) -> StyledState | None:
        (frame, (mode, _)), text = state.json, state.pending + byte
        if self._closing.startswith(text):
            return _write(state, b'"', STRING) if text == self._closing else state._replace(pending=text)
        if byte in _BLANKS and mode == lexer.BETWEEN:
            return state
        if frame.is_object and frame.is_waiting and frame.key is None and byte != b"}":
            return _write(state, b'"' + _escaped(byte), KEY)
        after = _write(state, byte, MARKUP)
        return after._replace(mode=ENDED) if after and reader.has_ended(after.json) else after

    def _in_opening(self, state: StyledState, byte: bytes) -> StyledState | None:
        if not (text := state.pending + byte).endswith(self._tail):
            return StyledState(state.json, TAIL, text)
        kind = next((kind for kind, ending in self._types.items() if text.endswith(ending)), None)
        if self.style.item:
            opening, mode = {"string": (b'"', STRING), "array": (b"[", MARKUP), "object": (b"{", MARKUP)}.get(
                kind or "", (b"", WORD)
            )
            return _write(state, opening, mode)
        frame, json_keys = state.json[0], self._json_keys
        is_json = kind != "string" if kind else json_keys.get(frame.key or b"", json_keys.get(b'""'))
        place = frame.place.members.get(frame.key or b"", frame.place.other_members)
        after = _write(state, b"0 ", SKIPPED)
        return after._replace(inner=reader.start(place)) if after and is_json else after

    def _in_value(self, state: StyledState, byte: bytes) -> StyledState | None:
        text, mode, inner = state.pending + byte, state.mode, state.inner
        if text == self._closing:
            return _write(state, {STRING: b'"', WORD: b" "}.get(mode, b""), MARKUP)
        cut = next(at for at in range(len(text) + 1) if self._closing.startswith(text[at:]))
        if mode != SKIPPED:
            after = _write(state, _escaped(text[:cut]) if mode == STRING else text[:cut], mode)
            return after and after._replace(pending=text[cut:])
        if inner and _goes_on_as_json(inner, byte):
            inner = reader.feed(inner, byte)
            return inner and StyledState(state.json, SKIPPED, text[cut:], inner)
        return StyledState(state.json, SKIPPED, text[cut:])


def _in_call(state: StyledState, data: bytes) -> StyledState | None:
    place, json_text = state.place, b""
    for at in range(len(data)):
        more, place = place.after(data[at : at + 1])
        json_text += more
        if place.depth == 0:
            break
    if (after := reader.feed(state.json, json_text)) is None:
        return None
    mode = ENDED if reader.has_ended(after) else STRING if place.quote else KEY if place.in_key else MARKUP
    return StyledState(after, mode, b"\\" * place.is_escaped, place=place)


def _goes_on_as_json(inner: reader.State, byte: bytes) -> bool:
    """A listed string may begin with a bracket too."""
    frame, (mode, _) = inner
    if frame.parent is None:
        return frame.is_waiting and byte in b"[{" + _BLANKS
    return mode in (lexer.STRING, lexer.ESCAPE) or byte in OUTSIDE_STRINGS


def _write(state: StyledState, json_text: bytes, mode: int) -> StyledState | None:
    after = reader.feed(state.json, json_text)
    return after and StyledState(after, mode)


def _escaped(text: bytes) -> bytes:
    return text.replace(b"\\", b"\\\\").replace(b'"', b'\\"')
