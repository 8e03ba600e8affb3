"""The mask engines. Each module turns a constraint into a program (slow) and loads a program (quick)."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import NamedTuple

from structgen_grammars.matching.matcher import Matcher

Importing = Callable[[], AbstractContextManager[object]]


class Program(NamedTuple):
    """A loaded program. It holds no output's state, and threads may share it."""

    size_bytes: int  # About how much memory it holds.
    matcher: Callable[[], Matcher]  # Gives a matcher at the start of the output.


def load_xgrammar(importing: Importing = nullcontext) -> ModuleType:
    """Our xgrammar module. Its first import takes seconds, since it brings in torch, and runs inside `importing`."""
    name = f"{__name__}.xgrammar"
    with nullcontext() if name in sys.modules else importing():
        return importlib.import_module(name)
