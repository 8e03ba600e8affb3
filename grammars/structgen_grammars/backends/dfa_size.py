"""Tells whether a regular expression's table of (state, token) steps will be small, without building it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from structgen_grammars.regex import charsets
from structgen_grammars.regex.nfa import Unroller
from structgen_grammars.regex.tree import Chars, Node, Text
from structgen_grammars.syntax.nodes import GrammarRule

MAX_POSITIONS = 512
MAX_STATES = 256
MAX_TRANSITIONS = 100_000


class _TooLarge(Exception):
    pass


@dataclass(eq=False, slots=True)
class _Position:
    """Reads one byte of `values`, if there are any, and leads on to `targets`."""

    targets: list[_Position]
    values: bytes = b""


def has_small_dfa(root: Node, first_bytes: bytes) -> bool:
    """`first_bytes` holds the first byte of each token that the expression could use."""
    try:
        start = _readers(_ByteUnroller().unroll(root, _Position([])))
    except _TooLarge:
        return False
    tokens_by_byte = np.bincount(np.frombuffer(first_bytes, dtype=np.uint8), minlength=256).tolist()
    states, pending, transitions = {start}, [start], 0
    readers = cache(_readers)
    while pending and len(states) <= MAX_STATES and transitions <= MAX_TRANSITIONS:
        targets: dict[int, frozenset[_Position]] = {}
        for position in pending.pop():
            following = readers(position.targets[0])
            for byte in position.values:
                targets[byte] = targets[byte] | following if byte in targets else following
        transitions += sum(tokens_by_byte[byte] for byte in targets)
        found = set(targets.values()) - states
        states |= found
        pending += found
    return not pending and transitions <= MAX_TRANSITIONS


def _readers(start: _Position) -> frozenset[_Position]:
    """The positions that may read the next byte."""
    reached, pending = set(), [start]
    while pending:
        if (position := pending.pop()) not in reached:
            reached.add(position)
            pending += () if position.values else position.targets
    return frozenset(position for position in reached if position.values)


class _ByteUnroller(Unroller[_Position]):
    def __init__(self) -> None:
        self._budget = MAX_POSITIONS

    def charge(self, node: Node) -> None:
        self._budget -= max(1, node.min_chars)
        if self._budget < 0:
            raise _TooLarge

    def fork(self, targets: list[_Position]) -> _Position:
        return _Position(targets)

    def leaf(self, node: Node, follow: _Position) -> _Position:
        match node:
            case Text(value):
                for byte in reversed(value.encode()):
                    follow = _Position([follow], bytes([byte]))
                return follow
            case Chars(ranges) if ranges[-1][1] < 128:
                return _Position([follow], bytes(charsets.codes(ranges)))
            case GrammarRule(body=body):
                return self.unroll(body, follow)
        raise _TooLarge
