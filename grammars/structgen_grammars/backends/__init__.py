"""The mask engines. Each module turns a constraint into a program (slow) and loads a program (quick)."""

from __future__ import annotations

from typing import Protocol

from structgen_grammars.matcher import Matcher


class Program(Protocol):
    """A loaded program. It holds no output's state, and threads may share it."""

    size_bytes: int  # About how much memory it holds.

    def matcher(self) -> Matcher:
        """A matcher at the start of the output."""
