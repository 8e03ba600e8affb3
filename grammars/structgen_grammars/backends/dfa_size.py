"""Tells whether a regular expression's table of (state, token) steps will be small, without building it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from structgen_grammars.syntax.expression import Chars, Choice, Expression, Repeat, Rule, Sequence, Text

MAX_POSITIONS = 512
MAX_STATES = 256
MAX_TRANSITIONS = 100_000


class _TooLarge(Exception):
    pass


@dataclass(eq=False, slots=True)
class _Position:
    """One byte of the expression, with its repeats unrolled."""

    values: frozenset[int]
    follow: set[_Position]


def has_small_dfa(root: Expression, first_bytes: bytes) -> bool:
    """`first_bytes` holds the first byte of each token that the expression could use."""
    try:
        start = frozenset(_Unroller().first(root, set()))
    except _TooLarge:
        return False
    tokens_by_byte = np.bincount(np.frombuffer(first_bytes, dtype=np.uint8), minlength=256).tolist()
    states, pending, transitions = {start}, [start], 0
    while pending and len(states) <= MAX_STATES and transitions <= MAX_TRANSITIONS:
        targets: dict[int, set[_Position]] = {}
        for position in pending.pop():
            for byte in position.values:
                targets.setdefault(byte, set()).update(position.follow)
        transitions += sum(tokens_by_byte[byte] for byte in targets)
        found = set(map(frozenset, targets.values())) - states
        states |= found
        pending += found
    return not pending and transitions <= MAX_TRANSITIONS


class _Unroller:
    def __init__(self) -> None:
        self._budget = MAX_POSITIONS

    def first(self, node: Expression, follow: set[_Position]) -> set[_Position]:
        """The positions that can come first in the node and then `follow`."""
        self._budget -= len(node.value) if isinstance(node, Text) and node.value else 1
        if self._budget < 0:
            raise _TooLarge
        match node:
            case Text(value):
                for byte in reversed(value.encode()):
                    follow = {_Position(frozenset([byte]), follow)}
                return follow
            case Chars(ranges) if ranges[-1][1] < 128:
                return {_Position(frozenset(byte for low, high in ranges for byte in range(low, high + 1)), follow)}
            case Sequence(items):
                for item in reversed(items):
                    follow = self.first(item, follow)
                return follow
            case Choice(items):
                return set().union(*(self.first(item, follow) for item in items))
            case Rule(body=body):
                return self.first(body, follow)
            case Repeat():
                return self._first_of_repeat(node, follow)
        raise _TooLarge

    def _first_of_repeat(self, node: Repeat, follow: set[_Position]) -> set[_Position]:
        if node.most is None:
            # A stand-in marks where the item ends, for the loop cannot be tied until its first positions are known.
            end = _Position(frozenset(), set())
            firsts = self.first(node.item, {end})
            start = firsts - {end} | follow
            _replace(firsts, end, start)
        else:
            start = follow
            for _ in range(node.most - node.least):
                start = self.first(node.item, start) | follow
        for _ in range(node.least):
            start = self.first(node.item, start)
        return start


def _replace(firsts: set[_Position], old: _Position, new: set[_Position]) -> None:
    positions = list(firsts)
    for position in positions:
        positions += position.follow.difference(positions)
    for position in positions:
        if old in position.follow:
            position.follow = position.follow - {old} | new
