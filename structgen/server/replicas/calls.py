"""Calls to the replicas through a Serve handle, with Ray's failures as the engine's errors."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from operator import methodcaller
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError

from structgen.engine.errors import UnavailableError
from structgen.server.replicas.replica import EVENTS_PER_RECEIPT, Answer

_NO_REPLICA = "no replica is running"


class ReplicaDiedError(UnavailableError):
    """The replica died before it had answered in full."""


class Calls:
    """Lives on the event loop. Cancelling a call cancels it on its replica."""

    def __init__(self, handle: Any, timeout_s: float) -> None:
        self._handle = handle
        self._timeout_s = timeout_s
        self._waits: set[asyncio.Timeout] = set()
        self._receipts: set[asyncio.Future[None]] = set()
        self._closed = False

    async def close(self) -> None:
        """Fail the calls in flight and all later ones, and wait until none needs Ray."""
        self._closed = True
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)
        while self._waits:
            await asyncio.sleep(0)

    async def one(self, call: methodcaller, group: str = "") -> Any:
        """The result from the replica that Serve chooses."""
        async with self._waiting():
            response = self._handle.options(method_name="call", multiplexed_model_id=group).remote(call)
            try:
                return (await response).unwrap()
            except asyncio.CancelledError:
                response.cancel()
                raise

    async def stream(self, call: methodcaller, group: str) -> AsyncGenerator[Any, None]:
        """Yields None once a replica has accepted the request, and then the request's events."""
        stream_id = uuid.uuid4().hex
        async with self._waiting():
            handle = self._handle.options(method_name="stream", stream=True, multiplexed_model_id=group)
            answers = handle.remote(call, stream_id)
        try:
            for count in itertools.count(1):
                async with self._waiting():
                    answer = await anext(answers, None)
                if answer is None:
                    return
                yield answer.unwrap()
                if count % EVENTS_PER_RECEIPT == 0:
                    self._confirm(stream_id)
        except BaseException:
            if not self._closed:
                answers.cancel()
            raise

    async def each(self, call: methodcaller, timeout_s: float) -> list[Answer]:
        """The answers of the living replicas, by their numbers. There is at least one."""
        async with self._waiting():
            try:
                response = self._handle.broadcast("call", call)
                results = await response.results_async(timeout_s=timeout_s, return_exceptions=True)
            except TimeoutError:
                raise UnavailableError(f"a replica did not answer within {timeout_s:g} s") from None
        for result in results:
            if not isinstance(result, Answer | RayActorError):
                raise result
        answers = [result for result in results if isinstance(result, Answer)]
        if not answers:
            raise UnavailableError(_NO_REPLICA)
        return sorted(answers, key=lambda answer: answer.replica)

    def _confirm(self, stream_id: str) -> None:
        """Tell the stream's replica to send more. A handle cannot address one, so all are told, in the background."""

        async def tell_all() -> None:
            with contextlib.suppress(UnavailableError):
                async with self._waiting():
                    await self._handle.broadcast("confirm", stream_id).results_async(return_exceptions=True)

        receipt = asyncio.ensure_future(tell_all())
        self._receipts.add(receipt)
        receipt.add_done_callback(self._receipts.discard)

    @contextlib.asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        closed = "the server is shutting down"
        if self._closed:
            raise UnavailableError(closed)
        wait = asyncio.timeout(self._timeout_s)
        try:
            async with wait:
                self._waits.add(wait)
                yield
        except TimeoutError:
            late = f"the request took longer than --request-timeout ({self._timeout_s:g} s)"
            raise UnavailableError(closed if self._closed else late) from None
        except RayActorError:
            raise ReplicaDiedError("the replica that had the request died") from None
        except DeploymentUnavailableError:
            raise UnavailableError(_NO_REPLICA) from None
        except BackPressureError:
            raise UnavailableError("too many requests wait for a replica (--max-queued-requests)") from None
        finally:
            self._waits.discard(wait)
