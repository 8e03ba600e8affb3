"""The CPU time that one extraction may take from its worker, which runs one step of one flow at a time."""

import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")

_BRIEF_S = 0.1


class OverrunError(BaseException):
    """Not an Exception, so that nothing in the flow takes it for a fault of its own."""


def overrun(*_: Any) -> NoReturn:
    """The handler of SIGVTALRM."""
    raise OverrunError


class CpuLimit:
    """For each step if the worker is the extraction's own, and else for all its slow steps together."""

    def __init__(self, seconds: float, *, is_alone: bool) -> None:
        self._seconds = self._left = seconds
        self._is_alone = is_alone

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Raises OverrunError. Native code does not stop for that, so a little later SIGPROF ends the process."""
        if self._left <= 0:
            raise OverrunError
        start = time.process_time()
        signal.setitimer(signal.ITIMER_PROF, self._left + min(self._seconds, 2))
        signal.setitimer(signal.ITIMER_VIRTUAL, self._left)
        try:
            return function(*arguments)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            if not self._is_alone and (spent := time.process_time() - start) > _BRIEF_S:
                self._left -= spent
