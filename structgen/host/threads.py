"""Awaiting a blocking call that must not depend on a thread pool."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import TypeVar

__all__ = ["run_on_own_thread"]

T = TypeVar("T")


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
