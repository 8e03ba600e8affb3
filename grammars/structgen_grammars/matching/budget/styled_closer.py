"""Proposes endings for a styled value: its text is read as JSON, and the JSON's endings are spelt in the style."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from structgen_grammars.jsontext.lexer import START
from structgen_grammars.jsontext.strings import spelt
from structgen_grammars.matching.budget.json_closer import JsonCloser
from structgen_grammars.matching.budget.json_reader import Phase, Reading
from structgen_grammars.matching.budget.work import Work
from structgen_grammars.matching.styled_literals import BEFORE_CALL, OUTSIDE, Place
from structgen_grammars.schema.styles.table import BLANKS, GAP, KEY, TYPE, Style, pieces

_MAX_GUESSES = 16
_BLANKS = BLANKS.encode()
_ANY_GAP, _ANY_NEWLINE = b"\0", b"\1"  # Stand in what is expected for whitespace that may be left out
_KINDS = {b'"': "string", b"{": "object", b"[": "array", b"t": "boolean", b"f": "boolean", b"n": "null"}
_ESCAPES = [bytes([code]) for code in b"\\'\"nrtbfu"]
_BETWEEN, _IN_KEY, _IN_STRING, _IN_JSON = range(4)


class _Guess(NamedTuple):
    """One way to read the text. A byte that may begin a marker is taken both ways, so nothing is held back."""

    json: Reading
    mode: int = _BETWEEN
    expected: bytes = b""  # The rest of a marker, after which the mode holds
    closings: tuple[bytes, ...] = ()  # Of the open elements
    place: Place = OUTSIDE  # In Python's literals, which count as written in JSON
    origin: int = 0  # A place in the JSON from which it can be spelt
    written: bytes = b""  # The text since then, without whitespace that means nothing


@dataclass(eq=False, slots=True)
class Guesses:
    live: list[_Guess]


class StyledCloser:
    """Like `JsonCloser` it is not exact, since the matcher judges every ending."""

    def __init__(self, json_closer: JsonCloser, style: Style, work: Work) -> None:
        self._json, self._style = json_closer, style
        self._terminator = style.terminator.encode()
        opening = b"{" * style.is_markup
        first = _Guess(json_closer.start, place=BEFORE_CALL if style.is_call else OUTSIDE, origin=len(opening))
        self.start = Guesses(list(self._fed(first, opening, work)))

    def read(self, state: Guesses, more: bytes, work: Work) -> Guesses | None:
        live = state.live
        for byte in (bytes([code]) for code in more):
            work.spend(len(live))
            distinct: dict[object, _Guess] = {}
            for guess in (after for earlier in live for after in self._step(earlier, byte, work)):
                frame = guess.json.frame
                distinct.setdefault((*guess[1:5], guess.json.lexer, frame.ways, frame.slots, frame.phase), guess)
            live = list(islice(distinct.values(), _MAX_GUESSES))
        return Guesses(live) if live else None

    def is_whole(self, state: Guesses, work: Work) -> bool:
        between = (guess for guess in state.live if guess.mode == _BETWEEN and not (guess.expected or guess.closings))
        closed = (after for guess in between for after in self._fed(guess, b"}" * self._style.is_markup, work))
        return any(self._json.is_whole(guess.json, work) for guess in closed)

    def endings(self, state: Guesses, variety: int, work: Work) -> list[bytes]:
        found: list[bytes] = []
        for guess in state.live:
            if guess.place.is_escaped:
                for byte in _ESCAPES:
                    after = self.read(Guesses([guess]), byte, work)
                    found += (byte + ending for ending in self.endings(after, variety, work)) if after else ()
                continue
            # The type that an opening has named may not be that of the cheapest value.
            is_typed = self._style.types and guess.mode == _IN_JSON and guess.json.frame.phase is not Phase.VALUE
            count = max(variety, len(_KINDS)) if is_typed and not guess.json.lexer.begun else variety
            for ending in self._json.endings(guess.json, count, work):
                if self._style.is_call:
                    found.append(guess.place.respelt(ending))
                    continue
                with suppress(ValueError):  # In a tag, text that only looks like a value
                    text = self._spell(guess.json.text[guess.origin :] + ending, work)
                    found += [guess.place.respelt(text[len(guess.written) :])] * text.startswith(guess.written)
        return sorted(dict.fromkeys(found), key=len)

    def _fed(self, guess: _Guess, json_text: bytes, work: Work) -> Iterator[_Guess]:
        if (reading := self._json.read(guess.json, json_text, work)) is not None:
            yield guess._replace(json=reading)

    def _step(self, guess: _Guess, byte: bytes, work: Work) -> Iterator[_Guess]:
        if self._style.is_call:
            json_text, place = guess.place.after(byte)
            yield from self._fed(guess._replace(place=place), json_text, work)
            return
        if wanted := guess.expected[:1]:
            onward = guess._replace(expected=guess.expected[1:])
            if wanted == _ANY_GAP and byte in _BLANKS:
                yield guess
            elif wanted == _ANY_NEWLINE and byte == b"\n":
                yield onward
            elif wanted in (_ANY_GAP, _ANY_NEWLINE):
                yield from self._step(onward, byte, work)
            elif wanted == byte:
                yield onward._replace(written=guess.written + byte)
            return
        steps = (self._between_elements if self._style.is_markup else self._between_values, self._in_key)
        for json_text, after in (*steps, self._in_string, self._in_json)[guess.mode](guess, byte):
            if not after.expected:
                yield from self._fed(after, json_text, work)
            elif any(self._step(after, byte, work)):  # The byte is the first that is expected.
                yield from (last for fed in self._fed(after, json_text, work) for last in self._step(fed, byte, work))

    def _between_elements(self, guess: _Guess, byte: bytes) -> Iterator[tuple[bytes, _Guess]]:
        frame, style = guess.json.frame, self._style
        if byte in _BLANKS:
            yield b"", guess
            return
        if guess.closings:
            yield b"}" if frame.is_object else b"]", _closed(guess)
        else:
            guess = guess._replace(origin=len(guess.json.text), written=b"")
        comma = b"," * (frame.phase is Phase.VALUE)
        if frame.is_object:
            yield comma + b'"', guess._replace(mode=_IN_KEY, expected=style.lead.encode())
        else:
            yield from self._values(guess, comma, style.item, style.item_key)

    def _values(self, guess: _Guess, json_text: bytes, opening: str, key: str) -> Iterator[tuple[bytes, _Guess]]:
        """A guess for each kind of value that may follow this part of an opening."""
        style = self._style
        ways: dict[tuple[bytes, int, bytes], None] = {}
        starts = {"string": (b'"', _IN_STRING)}
        if style.item:
            starts |= {"array": (b"[", _BETWEEN), "object": (b"{", _BETWEEN)}
        for kind in (*_KINDS.values(), "number"):
            expected = opening.replace(TYPE, style.types.get(kind, "")).encode().replace(GAP.encode(), _ANY_GAP)
            expected += _ANY_NEWLINE * (style.newlines and kind == "string")
            ways[*starts.get(kind, (b"", _IN_JSON)), expected] = None
        closings = (*guess.closings, style.closing.replace(KEY, key).encode(errors="surrogateescape"))
        for start, mode, expected in ways:
            yield json_text + start, guess._replace(mode=mode, expected=expected, closings=closings)

    def _between_values(self, guess: _Guess, byte: bytes) -> Iterator[tuple[bytes, _Guess]]:
        if not guess.json.lexer.begun:
            guess = guess._replace(origin=len(guess.json.text), written=b"")
        if byte in _BLANKS:
            yield b" ", guess
        elif byte == self._terminator[:1]:
            yield b'"', guess._replace(mode=_IN_STRING, expected=self._terminator, closings=(self._terminator,))
        elif guess.json.frame.awaits_key and byte != b"}":
            yield b'"' + _escaped(byte), guess._replace(mode=_IN_KEY, written=byte)
        elif byte not in b"'\"":
            yield self._as_json(guess, byte)

    def _as_json(self, guess: _Guess, byte: bytes) -> tuple[bytes, _Guess]:
        json_text, place = guess.place.after(byte) if self._style.python else (byte, OUTSIDE)
        return json_text, guess._replace(place=place, written=guess.written + json_text)

    def _in_key(self, guess: _Guess, byte: bytes) -> Iterator[tuple[bytes, _Guess]]:
        style = self._style
        rest = "".join(pieces(style.opening)[2:]) or ":"
        if not style.is_markup:
            yield b'":', guess._replace(mode=_BETWEEN, expected=_ANY_GAP + b":")
        elif byte == rest.encode()[:1]:
            key = guess.written.rpartition(style.lead.encode())[2].decode(errors="surrogateescape")
            yield from self._values(guess, b'":', rest, key)
        for char, escape in style.escapes.items():
            yield spelt(char), guess._replace(expected=escape.encode())
        if byte not in (rest[0] + "".join(style.escapes)).encode():
            yield _escaped(byte), guess._replace(written=guess.written + byte)

    def _in_string(self, guess: _Guess, byte: bytes) -> Iterator[tuple[bytes, _Guess]]:
        if byte == self._terminator[:1] or (byte == b"\n" and self._style.newlines):
            yield b'"', _closed(guess, _ANY_NEWLINE * self._style.newlines)
        after = guess._replace(written=guess.written + byte)
        if not after.written.endswith(self._terminator) or len(guess.json.lexer.begun) < len(self._terminator):
            yield _escaped(byte), after

    def _in_json(self, guess: _Guess, byte: bytes) -> Iterator[tuple[bytes, _Guess]]:
        frame, is_flat = guess.json.frame, not self._style.item
        is_inside = is_flat and frame.parent and frame.parent.parent
        if is_inside or byte.isalnum() or byte in b"+-." + b"[{" * is_flat:
            yield self._as_json(guess, byte)
        elif byte in _BLANKS:
            yield b" ", guess
        elif guess.json.lexer.begun or frame.phase is Phase.VALUE:
            yield b" ", _closed(guess)

    def _spell(self, json_text: bytes, work: Work) -> bytes:
        """JSON from between two of the root's members or, for bare keys, from between any two lexemes."""
        lexemes, style = START.feed(json_text + b" ")[0], self._style
        work.spend(5 + len(lexemes))
        parts: list[bytes] = []
        closings: list[bytes] = []
        key, depth, begin = None, 0, 0
        for (lexeme, start, end), following in zip(lexemes, [*lexemes[1:], (b"", 0, 0)], strict=False):
            is_key, is_string = following[0] == b":", lexeme.startswith(b'"')
            text = json.loads(lexeme).encode(errors="surrogatepass") if is_string else lexeme
            if not style.is_markup:
                parts.append(self._terminator + text + self._terminator if is_string and not is_key else text)
            elif depth:  # In JSON that stays as it is
                depth += (lexeme in b"[{") - (lexeme in b"]}")
                parts += [] if depth else [json_text[begin:end], closings.pop()]
            elif is_key:
                key = json.loads(lexeme)
            elif lexeme in b"]}":
                parts.append(closings.pop() if closings else b"")
            elif lexeme not in b",:":
                opening, closing = style.element(key, _KINDS.get(lexeme[:1], "number"))
                parts.append(opening.encode())
                if lexeme in b"[{":
                    closings.append(closing.encode())
                    depth, begin = int(not style.item), start
                else:
                    parts += [text, closing.encode()]
                key = None
        return b"".join(parts)


def _closed(guess: _Guess, before: bytes = b"") -> _Guess:
    return guess._replace(mode=_BETWEEN, expected=before + guess.closings[-1], closings=guess.closings[:-1])


def _escaped(byte: bytes) -> bytes:
    return spelt(byte.decode()) if byte.isascii() else byte
