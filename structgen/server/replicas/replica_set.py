"""The Backend over several replicas."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from functools import partialmethod
from operator import methodcaller
from typing import Any, Self, TypeVar

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from structgen.engine import startup
from structgen.engine.config import EngineConfig
from structgen.engine.errors import UnavailableError
from structgen.engine.wire.requests import AbortRequest, EncodeRequest, GenerateOptions, GenerateRequest
from structgen.engine.wire.sizes import by_size
from structgen.engine.wire.validation import parse
from structgen.server.config import ServerConfig
from structgen.server.replicas.affinity import Affinity, group_of
from structgen.server.replicas.calls import Calls, ReplicaDiedError
from structgen.server.replicas.deployment import Deployment
from structgen.server.replicas.replica import Answer
from structgen.server.replicas.request_ids import RequestIds

logger = logging.getLogger(__name__)

T = TypeVar("T")

_ANSWER_TIMEOUT_S = 30.0
_ABORT_AGAIN_S = 0.25


class ReplicaSet:
    """AsyncEngine documents each method."""

    def __init__(self, engine_config: EngineConfig, config: ServerConfig) -> None:
        startup.check_config(engine_config)
        self._config = engine_config
        self._deployment = Deployment(engine_config, config)
        self._affinity = Affinity(config.dp_size)
        self._ids = RequestIds(engine_config.max_batch_size)
        self._open_calls: Calls | None = None
        self._aborts: set[asyncio.Future[None]] = set()

    async def start(self) -> None:
        calls = Calls(await self._deployment.start(), self._config.request_timeout)
        await calls.one(methodcaller("health"))  # Returns once the handle has heard of the replicas.
        self._open_calls = calls

    async def close(self) -> None:
        if self._open_calls is not None:
            await self._open_calls.close()
        await self._deployment.close()

    async def wait_ended(self) -> str:
        return await self._deployment.wait_ended()

    async def generate(self, body: Mapping[str, Any], options: GenerateOptions | None = None) -> Any:
        calls, body, options = self._calls, _with_rid(body), options or GenerateOptions()
        request = await by_size(body, parse, GenerateRequest, body, self._config.preferred_sampling_params)
        wanted_group = await by_size((body, options.constraint and options.constraint.text), group_of, request, options)
        call = methodcaller("generate", body, options)
        async with contextlib.AsyncExitStack() as held:
            held.enter_context(self._ids.claim(request))
            group = held.enter_context(self._affinity.pin(wanted_group))
            if not request.stream:
                return await _retried(lambda: calls.one(call, group))

            async def accepted() -> AsyncGenerator[Any, None]:
                events = await held.enter_async_context(contextlib.aclosing(calls.stream(call, group)))
                await anext(events)
                return events

            return _ReplicaEvents(await _retried(accepted), held.pop_all())

    async def encode(self, body: Mapping[str, Any]) -> Any:
        body = _with_rid(body)
        with self._ids.claim(await by_size(body, parse, EncodeRequest, body)):
            return await self._ask_one("encode", body)

    async def abort(self, body: Mapping[str, Any]) -> None:
        request = await by_size(body, parse, AbortRequest, body)
        targets = self._ids.snapshot(None if request.abort_all else request.rid)
        follow_up = asyncio.ensure_future(self._abort_stragglers(targets))
        self._aborts.add(follow_up)
        follow_up.add_done_callback(self._aborts.discard)
        await self._ask_each("abort", body)

    async def flush_cache(self, timeout_s: float = 0.0) -> None:
        for answer in await self._calls.each(methodcaller("flush_cache", timeout_s), timeout_s + _ANSWER_TIMEOUT_S):
            answer.unwrap()

    async def health(self, *, generate: bool = False) -> None:
        """The server is well while any replica is."""
        await self._ask_each("health", generate=generate)

    async def server_info(self) -> dict[str, Any]:
        answers = await self._ask_each("server_info")
        states = [{"replica": one.replica, **one.value["internal_states"][0]} for one in answers]
        return {**answers[0].value, "ray_address": self._deployment.address, "internal_states": states}

    async def metrics(self) -> list[Metric]:
        answers = []
        with contextlib.suppress(UnavailableError):
            answers = await self._ask_each("metrics")
        return [GaugeMetricFamily("num_replicas", "Replicas that answer.", len(answers)), *_labelled(answers)]

    @property
    def _calls(self) -> Calls:
        if self._open_calls is None:
            raise UnavailableError("the model is still loading")
        return self._open_calls

    async def _ask_one(self, method: str, *arguments: Any) -> Any:
        return await _retried(lambda: self._calls.one(methodcaller(method, *arguments)))

    # Any one replica can answer these.
    tokenize = partialmethod(_ask_one, "tokenize")
    detokenize = partialmethod(_ask_one, "detokenize")
    check = partialmethod(_ask_one, "check")
    render_chat = partialmethod(_ask_one, "render_chat")
    examine = partialmethod(_ask_one, "examine")
    model_info = partialmethod(_ask_one, "model_info")
    chat_profile = partialmethod(_ask_one, "chat_profile")

    async def _ask_each(self, method: str, *arguments: Any, **keywords: Any) -> list[Answer]:
        """The answers that are no errors. If all are, the first is raised."""
        answers = await self._calls.each(methodcaller(method, *arguments, **keywords), _ANSWER_TIMEOUT_S)
        good = [answer for answer in answers if answer.error is None]
        return good or answers[0].unwrap()

    async def _abort_stragglers(self, targets: dict[str, object]) -> None:
        """An abort can overtake a request that is on its way to a replica, or to a second one."""
        while any(self._ids.holds(rid, claim) for rid, claim in targets.items()):
            await asyncio.sleep(_ABORT_AGAIN_S)
            for rid, claim in targets.items():
                if self._ids.holds(rid, claim):
                    with contextlib.suppress(UnavailableError):
                        await self._ask_each("abort", {"rid": rid})


class _ReplicaEvents:
    """A request's events. What the request holds is released as soon as they end."""

    def __init__(self, events: AsyncGenerator[Any, None], held: contextlib.AsyncExitStack) -> None:
        self._events = events
        self.aclose = held.aclose

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        try:
            return await anext(self._events)
        except BaseException:
            await self.aclose()
            raise


def _with_rid(body: Mapping[str, Any]) -> dict[str, Any]:
    """Every request gets its id here, so that `abort_all` can follow up on it."""
    return {**body, "rid": uuid.uuid4().hex} if body.get("rid") in (None, "", []) else dict(body)


async def _retried(attempt: Callable[[], Awaitable[T]]) -> T:
    """Try again if the replica dies, but only once, since the request may be what kills it."""
    try:
        return await attempt()
    except ReplicaDiedError:
        logger.warning("A replica died. Its request goes to another.")
        return await attempt()


def _labelled(answers: list[Answer]) -> list[Metric]:
    merged: dict[str, Metric] = {}
    for answer in answers:
        label = {"replica": str(answer.replica)}
        for family in answer.value:
            into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            into.samples += [sample._replace(labels=sample.labels | label) for sample in family.samples]
    return list(merged.values())
