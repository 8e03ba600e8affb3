"""The two places where the core can run: a thread of this process, or a process of its own."""

import contextlib
import logging
import os
import subprocess
import threading
from collections.abc import Callable
from typing import Any, Protocol

from structgen.engine.config import EngineConfig
from structgen.engine.ipc.channel import Channel, unpack_events
from structgen.engine.ipc.messages import Command, CoreInfo, Event, Shutdown
from structgen.host.processes import ChildProcess, describe_exit
from structgen.host.torch_defaults import TORCH_DEFAULTS
from structgen.models.errors import ModelError

logger = logging.getLogger(__name__)

# A link reports the CoreInfo once, then each step's events, and last a string that says why the core ended.
News = CoreInfo | list[Event] | str

CORE_THREAD = "structgen-core"
_STOP_TIMEOUT_S = 5.0


class CoreLink(Protocol):
    """A running core. Its news is reported on a thread of the link's."""

    def send(self, command: Command) -> None:
        """Never blocks. Allowed once the CoreInfo has been reported."""

    def close(self) -> None:
        """Stop the core and wait for it."""


def describe_failure(error: BaseException) -> str:
    """Why the core ended. A traceback is logged where the cause is not one that we can explain."""
    if isinstance(error, ModelError):
        return str(error)
    logger.error("the engine failed", exc_info=error)
    return f"{type(error).__name__}: {error}"


class ThreadLink:
    """The core on a thread, where functions and the live model can be shared with the caller."""

    def __init__(self, config: EngineConfig, report: Callable[[News], None]) -> None:
        self._core: Any = None
        self._closed = False
        self._thread = threading.Thread(target=self._run, args=(config, report), name=CORE_THREAD, daemon=True)
        self._thread.start()

    def send(self, command: Command) -> None:
        core = self._core
        if core is not None:
            core.send(command)

    def close(self) -> None:
        self._closed = True
        if self._core is not None:  # A thread cannot be stopped while it loads. It will see the flag.
            self.send(Shutdown())
            self._thread.join()

    def _run(self, config: EngineConfig, report: Callable[[News], None]) -> None:
        ending = "the engine was shut down"
        try:
            from structgen.engine.core.loop import EngineCore

            self._core = EngineCore(config, report)
            if self._closed:
                self._core.send(Shutdown())
            report(self._core.info)
            self._core.run()
        except BaseException as error:  # A panic in native code is no Exception.
            ending = describe_failure(error)
        finally:
            self._core = None
            report(ending)


class ProcessLink:
    """The core in a child process, so that HTTP and tokenizing do not share its GIL.

    The child ends when the pipe does, so it cannot outlive this process.
    """

    def __init__(self, config: EngineConfig, report: Callable[[News], None]) -> None:
        self._process = ChildProcess("structgen.engine.ipc.main", TORCH_DEFAULTS | dict(os.environ))
        self._started = self._closed = False
        self._report = report
        self._channel = Channel(self._process.connection)
        self._channel.send((config, logging.getLogger("structgen").getEffectiveLevel()))
        threading.Thread(target=self._read, args=(report,), name="structgen-events", daemon=True).start()

    def send(self, command: Command) -> None:
        if not self._channel.is_writing and not self._closed and self._process.poll() is None:
            self._report("the thread that sends it commands has ended")  # The heartbeat comes by every second.
        self._channel.send(command)

    def close(self) -> None:
        self._closed = True
        if self._started:
            self.send(Shutdown())
        self._channel.flush(0)
        self._reap(_STOP_TIMEOUT_S if self._started else 0)

    def _reap(self, timeout_s: float) -> int:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout_s)
        self._process.kill_group()
        return self._process.wait()

    def _read(self, report: Callable[[News], None]) -> None:
        ending = None
        try:
            for message in self._channel:
                if isinstance(message, str):
                    ending = message
                    break
                self._started = True
                report(unpack_events(message) if isinstance(message, list) else message)
        except BaseException as error:
            ending = describe_failure(error)
        report(ending or f"the engine's process {describe_exit(self._reap(_STOP_TIMEOUT_S))}")
