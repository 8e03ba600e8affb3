"""The program that runs the core for a server: `python -m structgen.engine.ipc.main DESCRIPTOR`.

It is sent the config, then commands. It sends the CoreInfo, then lists of events, and a string if it fails.
"""

import logging
import os
import queue
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from structgen.engine.ipc.channel import Channel, pack_events
from structgen.engine.ipc.links import describe_failure
from structgen.engine.ipc.messages import Shutdown
from structgen.host.logs import log_to_stderr
from structgen.host.memory import keep_tidy

_ORPHAN_GRACE_S = 2.0
# Each torch call gives up the GIL. A busy mask thread then keeps it for this long: 5 ms by Python's default.
_SWITCH_INTERVAL_S = 0.00012


class _Inbox:
    """Reads the pipe from the start, so that the parent's death is noticed even while the model loads."""

    def __init__(self, channel: Channel) -> None:
        self._early: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.deliver: Any = self._early.put
        self.first = self._early.get
        threading.Thread(target=self._read, args=(channel,), name="structgen-inbox", daemon=True).start()

    def _read(self, channel: Channel) -> None:
        try:
            for message in channel:
                self.deliver(message)
            self.deliver(Shutdown())
            time.sleep(_ORPHAN_GRACE_S)
        except BaseException:
            logging.getLogger("structgen.engine").exception("could not read a command")
        os._exit(1)


def _exit_with_thread(death: threading.ExceptHookArgs) -> None:
    """Each of our threads here is one that requests would wait for, and the pipe's cannot report its own death."""
    name = death.thread.name if death.thread else ""
    logging.getLogger("structgen.engine").error("the thread %s failed", name, exc_info=death.exc_value)
    if name.startswith("structgen-"):
        os._exit(1)


def main(descriptor: int) -> int:
    """Run the core until it is shut down, fails or loses its parent."""
    os.set_inheritable(descriptor, False)  # A grandchild that held the pipe would hide this process's death.
    channel = Channel(Connection(descriptor))
    inbox = _Inbox(channel)
    config, log_level = inbox.first()
    log_to_stderr(log_level)
    threading.excepthook = _exit_with_thread
    try:
        from structgen.engine.core.loop import EngineCore

        core = EngineCore(config, lambda events: channel.send(pack_events(events)), rehearse=True)
        keep_tidy()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        inbox.deliver = core.send
        channel.send(core.info)
        core.run()
    except BaseException as error:  # A panic in native code is no Exception.
        channel.send(describe_failure(error))
        return 1
    finally:
        channel.flush(_ORPHAN_GRACE_S)
    return 0


if __name__ == "__main__":
    status = main(int(sys.argv[1]))
    sys.stdout.flush()
    os._exit(status)  # Tearing down torch and Triton takes a second, and their complaints would bury the real error.
