"""Awaiting blocking work from an event loop."""

import asyncio
import concurrent.futures
import errno
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from structgen.host.priority import lower_thread_priority

T = TypeVar("T")

# At the usual priority: this work holds the GIL, and the event loop would wait while its thread is kept off a core.
_ASIDE = concurrent.futures.ThreadPoolExecutor(2, "structgen-aside")


class TextThreads:
    """Threads for a request's text. Long documents and images have their own, so short prompts never wait."""

    def __init__(self) -> None:
        self._light = concurrent.futures.ThreadPoolExecutor(4, "structgen-text", lower_thread_priority)
        # Only two, since a decoded photograph, or a book being tokenized, takes hundreds of megabytes.
        self._heavy = concurrent.futures.ThreadPoolExecutor(2, "structgen-heavy", lower_thread_priority)

    async def run(self, function: Callable[..., T], *arguments: Any, heavy: bool = False) -> T:
        return await run_in(self._heavy if heavy else self._light, function, *arguments)

    def close(self) -> None:
        self._light.shutdown(wait=False)
        self._heavy.shutdown(wait=False)


async def run_aside(function: Callable[..., T], *arguments: Any) -> T:
    """Do a large request's Python work on a thread. It must make no long call that holds the GIL."""
    return await run_in(_ASIDE, function, *arguments)


async def run_in(threads: concurrent.futures.Executor, function: Callable[..., T], *arguments: Any) -> T:
    """Await a call on a pool. If no thread can be started, the error is the system's own: an OSError of EAGAIN."""
    try:
        outcome = asyncio.get_running_loop().run_in_executor(threads, function, *arguments)
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, str(error)) from error
    return await outcome


async def run_on_own_thread(function: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but on a daemon thread.

    A pool refuses work once the interpreter is exiting, and delays the exit until its work, such as a download, ends.
    """
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    try:
        threading.Thread(target=run, name="structgen-task", daemon=True).start()
    except RuntimeError:  # From Python 3.12, no thread starts during exit.
        run()
    return await asyncio.wrap_future(outcome)
