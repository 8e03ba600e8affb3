"""Tells whether a regular expression's table of (state, token) steps will be small, without building it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from structgen_grammars.regex.nfa import Unroller
from structgen_grammars.regex.tree import Chars, Node, Text
from structgen_grammars.syntax.nodes import Rule

MAX_POSITIONS = 512
MAX_STATES = 256
MAX_TRANSITIONS = 100_000


class _TooLarge(Exception):
    pass


@dataclass(eq=False)
class _Position:
    """Reads one byte of `values`, if there are any, and leads on to `targets`."""

    targets: list[_Position]
    values: bytes = b""

    @cached_property
    def follow(self) -> frozenset[_Position]:
        """The positions that may read the next byte."""
        reached, pending = set(), list(self.targets)
        while pending:
            if (position := pending.pop()) not in reached:
                reached.add(position)
                pending += () if position.values else position.targets
        return frozenset(position for position in reached if position.values)


def has_small_dfa(root: Node, first_bytes: bytes) -> bool:
    """`first_bytes` holds the first byte of each token that the expression could use."""
    try:
        start = _Position([_ByteUnroller().unroll(root, _Position([]))]).follow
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
                return _Position([follow], b"".join(bytes(range(low, high + 1)) for low, high in ranges))
            case Rule(body=body):
                return self.unroll(body, follow)
        raise _TooLarge
