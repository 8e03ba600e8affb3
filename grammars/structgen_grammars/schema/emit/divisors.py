"""Terminals for numbers that must, or must not, be multiples. Digits are bounded, so they form a finite graph.

Bounds and remainders are all in the one graph. An intersection of smaller ones would be shorter to write, but
llguidance searches an intersection for a way to finish it after each digit, and may run out of fuel while decoding.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

from structgen_grammars.schema.emit.lark import Lark
from structgen_grammars.schema.ir import numbers
from structgen_grammars.schema.ir.numbers import SAFE_DIGITS
from structgen_grammars.schema.ir.shapes import Numbers
from structgen_grammars.schema.limits import MAX_DIGITS

_FEWEST_KEPT = 500  # A range is not narrowed to fewer steps than this.
_MOST_JOINED = 2  # States after joining the lengths, for each one before
_DEAD, _END = -1, 0
_NO_DIGITS = (_DEAD,) * 10


class _State(NamedTuple):
    may_end: bool
    point: int  # The state after a decimal point
    digits: tuple[int, ...]  # The state after each digit


class _Scale(NamedTuple):
    """The shape's steps, for numbers that are counted in units of the last of `places` decimal places."""

    places: int
    step: int
    off_steps: tuple[int, ...]
    period: int


class _Start(NamedTuple):
    sign: str
    state: int
    takes_zeros: bool  # Whether ".0" may follow


class _TooLarge(Exception):
    pass


def decimal_places(shape: Numbers) -> int:
    """The places in which multiples differ. Without a step, a number that has more is a multiple of nothing."""
    return max(map(numbers.places, [shape.step] if shape.step else shape.off_steps))


def num_remainders(shape: Numbers) -> int:
    """After how many units of the last decimal place the multiples come round again."""
    return _scale(shape, decimal_places(shape)).period


def _scale(shape: Numbers, places: int) -> _Scale:
    step = (shape.step * 10**places).numerator if shape.step else 1
    off_steps = tuple((off_step * 10**places).numerator for off_step in shape.off_steps)
    return _Scale(places, step, off_steps, math.lcm(step, *off_steps))


class MultiplesGraph:
    """The shape's numbers with up to `width` digits before the point, and `decimal_places` after it.

    If those need more than `max_states`, it holds the ones nearest to zero, and `is_narrowed`.
    """

    def __init__(self, shape: Numbers, flexible: bool, width: int, max_states: int) -> None:
        self._max_states = max_states
        self._takes_zeros = not shape.bare_integers and (flexible or not shape.step)
        self._whole, self._fine = _scale(shape, 0), _scale(shape, decimal_places(shape))
        self._multiples = {n: numbers.multiples(shape, Fraction(1, 10**n)) for n in {0, self._fine.places}}
        self._states = [_State(True, _DEAD, _NO_DIGITS)]
        self._indices = {self._states[_END]: _END, _State(False, _DEAD, _NO_DIGITS): _DEAD}
        self._known: dict[tuple[int, ...], int] = {}
        self._starts: list[_Start] = []
        self.is_narrowed = False
        for reach in range(1, width + 1):
            try:
                self._starts = [start for sign in ("", "-") for start in self._signed(sign, reach, width)]
            except _TooLarge:
                self.is_narrowed = True
                if 10 ** (reach - 1) < _FEWEST_KEPT * (shape.step or 1):
                    self._starts = []
                break
        with suppress(_TooLarge):
            self._starts = self._joined_starts()

    def terminal(self, lark: Lark) -> str:
        """The empty string if the graph holds no number."""
        names = {_END: ""}

        def name_of(index: int) -> str:
            if index not in names:
                state, moves = self._states[index], defaultdict(list)
                for char, target in zip(".0123456789", (state.point, *state.digits), strict=True):
                    moves[target].append(f'"{char}"')
                moves.pop(_DEAD, None)
                body = " | ".join(f"{_group(texts)} {name_of(target)}" for target, texts in moves.items())
                names[index] = lark.terminal(f"({body})?" if state.may_end else body)
            return names[index]

        groups = defaultdict(list)
        for sign, state, takes_zeros in self._starts:
            groups[state, takes_zeros].append(sign)
        options = defaultdict(list)
        for (state, takes_zeros), signs in groups.items():
            prefix = '"-"?' if len(signs) > 1 else '"-"' * len(signs[0])
            options[prefix, rf"/(\.0{{1,{MAX_DIGITS}}})?/" * takes_zeros].append(name_of(state))
        body = " | ".join(f"{prefix} {_group(states)} {zeros}" for (prefix, zeros), states in options.items())
        return body and lark.terminal(body)

    def _joined_starts(self) -> list[_Start]:
        """One start for many lengths, so that the lexer is in one state at a time. Powers of two can make this huge."""
        joined: dict[tuple[int, ...], int] = {(): _DEAD}
        allowance = _MOST_JOINED * len(self._states)

        def join(indices: Iterable[int]) -> int:
            key = tuple(index for index in dict.fromkeys(indices) if index != _DEAD)
            if len(key) == 1:
                return key[0]
            if key not in joined:
                if len(joined) > allowance:
                    raise _TooLarge
                states = [self._states[index] for index in key]
                columns = zip(*(state.digits for state in states), strict=True)
                point = max(state.point for state in states)
                joined[key] = self._index(_State(any(s.may_end for s in states), point, tuple(map(join, columns))))
            return joined[key]

        groups = defaultdict(list)
        for sign, state, takes_zeros in self._starts:
            groups[sign, takes_zeros].append(state)
        return [_Start(sign, join(states), takes_zeros) for (sign, takes_zeros), states in groups.items()]

    def _signed(self, sign: str, reach: int, width: int) -> list[_Start]:
        """A start for each length of the numbers with this sign, up to about 10**reach beyond the one nearest zero."""
        nearest = self._sizes(sign, 0)[0]
        end = (nearest // 10**reach + 1 + (nearest >= 10 ** (reach - 1) and reach > 1)) * 10**reach
        starts = []
        for length in range(1, width + 1):
            is_short = length + self._fine.places <= SAFE_DIGITS
            scale = self._fine if is_short else self._whole
            unit, (low, high) = 10**scale.places, self._sizes(sign, scale.places)
            low, high = max(low, unit * 10 ** (length - 1) * (length > 1)), min(high, unit * min(end, 10**length) - 1)
            if (state := self._state(scale, length + scale.places, 0, low, high)) != _DEAD:
                starts.append(_Start(sign, state, is_short and self._takes_zeros and not scale.places))
        return starts

    def _sizes(self, sign: str, places: int) -> tuple[int, int]:
        first, last = self._multiples[places]
        return (max(-last, 1), -first) if sign else (max(first, 0), last)

    def _state(self, scale: _Scale, left: int, base: int, low: int, high: int) -> int:
        """The state with `left` digits to come, which spell from `low` to `high`, and are added to `base`."""
        if low + (-base - low) % scale.step > high:
            return _DEAD
        if left == 0:
            return _END if all(base % step for step in scale.off_steps) else _DEAD
        key = (scale.places, left, base, low, high)
        if key not in self._known:
            if len(self._known) >= self._max_states:
                raise _TooLarge
            unit = 10 ** (left - 1)
            targets = tuple(
                self._state(scale, left - 1, (base + at) % scale.period, max(low - at, 0), min(high - at, unit - 1))
                for at in range(0, 10 * unit, unit)
            )
            may_end = left <= scale.places and low == 0 and self._state(scale, 0, base, 0, 0) == _END
            if left == scale.places:
                state = _State(may_end, self._index(_State(False, _DEAD, targets)), _NO_DIGITS)
            else:
                state = _State(may_end, _DEAD, targets)
            self._known[key] = self._index(state)
        return self._known[key]

    def _index(self, state: _State) -> int:
        if state not in self._indices:
            self._indices[state] = len(self._states)
            self._states.append(state)
        return self._indices[state]


def _group(options: list[str]) -> str:
    return f"({' | '.join(options)})" if len(options) > 1 else options[0]
