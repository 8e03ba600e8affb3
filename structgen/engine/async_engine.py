"""The engine for async callers: one method for each native route, taking its body and giving its reply."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from prometheus_client import Metric

from structgen import __version__
from structgen.engine import startup, tuned
from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.front_end import FrontEnd
from structgen.engine.intake import tokenizing
from structgen.engine.ipc.client import CoreClient
from structgen.engine.thinking.markers import Thinking
from structgen.engine.verdict.finding import Finding, Question
from structgen.engine.wire.requests import (
    AbortRequest,
    ChatOptions,
    CheckRequest,
    DetokenizeRequest,
    GenerateOptions,
    TokenizeRequest,
)
from structgen.engine.wire.sizes import by_size, is_large
from structgen.engine.wire.validation import parse
from structgen.host.threads import run_on_own_thread
from structgen.models.errors import ModelError

logger = logging.getLogger(__name__)

_POLL_S = 0.05
_PROBE_TIMEOUT_S = 20.0


@dataclasses.dataclass(frozen=True)
class ChatProfile:
    """What a chat protocol needs to know of the model."""

    template: str  # Its Jinja source; empty if it has none.
    added_tokens: tuple[str, ...]
    sampling_defaults: Mapping[str, Any]  # From generation_config.json.
    thinking: Thinking | None = None  # Its markers, if it thinks.


class AsyncEngine:
    """Use it from one event loop. Until `start` returns, and after the core ends, methods raise UnavailableError.

    Cancelling a call aborts its work.
    """

    def __init__(self, config: EngineConfig, *, own_process: bool = True) -> None:
        """The core runs in a process of its own, as for a server, or else on a thread.

        Only the former makes `start` wait for all that a first request would otherwise load.
        """
        startup.check_config(config)
        self._config, self._default_lora = tuned.with_base_model(config)
        self._own_process = own_process
        self._core: CoreClient | None = None
        self._front: FrontEnd | None = None
        self._supervisor: asyncio.Future[None] | None = None
        self._is_started = False
        self._sampling_defaults: dict[str, Any] = {}
        self._tunings: dict[str, Any] = {}

    async def start(self) -> None:
        """Load the model, or raise a ModelError that says why it cannot be."""
        config = self._config
        try:
            # transformers' lazy imports are not safe on two threads at once, so a core on a thread starts second.
            core = self._core = CoreClient(config, own_process=True) if self._own_process else None
            encoder = await run_on_own_thread(lambda: startup.load_encoder(config))
            self._sampling_defaults = await run_on_own_thread(lambda: startup.read_sampling_defaults(config))
            self._tunings = await run_on_own_thread(lambda: tuned.tunings_of(config))
            core = self._core = core or CoreClient(config, own_process=False)
            info = await core.started()
            compiler = await run_on_own_thread(lambda: startup.load_compiler(config, info))
            front = self._front = FrontEnd(config, core, info, encoder, compiler)
            self._supervisor = asyncio.ensure_future(self._supervise(core, front))
            if self._own_process and not config.is_embedding:
                await self._rehearse(core, front, self._supervisor)
            self._is_started = True
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        """Fail the requests in flight, stop every thread and process, and wait for them."""
        if self._core is not None:
            await self._core.close()
        front, self._front = self._front, None
        if front is not None and self._supervisor is not None:
            await asyncio.wait([self._supervisor])
            await run_on_own_thread(front.close)

    async def wait_ended(self) -> str:
        """Wait until the engine dies or is closed, and say why."""
        assert self._core is not None, "start() comes first"
        return await self._core.ended()

    async def generate(self, body: Mapping[str, Any], options: GenerateOptions | None = None) -> Any:
        """The reply of /generate: a dict, or a list of them for a batch.

        With `stream`, an async iterator of dicts, returned once the request has passed every check. Exhaust it or
        call its `aclose`.
        """
        if self._default_lora and not body.get("lora_path"):
            body = {**body, "lora_path": self._default_lora}
        options, adapter = options or GenerateOptions(), body.get("lora_path")
        if options.is_native and isinstance(adapter, str) and adapter in self._tunings:
            options = dataclasses.replace(options, chat=dataclasses.replace(options.chat, is_tuned=True))
        return await self._ready().generate(body, options)

    async def encode(self, body: Mapping[str, Any]) -> dict[str, Any] | list[dict[str, Any]]:
        """The reply of /encode."""
        return await self._ready().encode(body)

    async def tokenize(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """The reply of /tokenize."""
        front, request = self._ready(), await by_size(body, parse, TokenizeRequest, body)
        arguments = (request, front.encoder, front.info, self._config.max_prompt_chars)
        return await front.threads.run(tokenizing.tokenize, *arguments, heavy=is_large(body))

    async def detokenize(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """The reply of /detokenize."""
        front, request = self._ready(), await by_size(body, parse, DetokenizeRequest, body)
        arguments = (request, front.encoder, front.info, self._config.max_prompt_chars)
        return await front.threads.run(tokenizing.detokenize, *arguments, heavy=is_large(body))

    async def check(self, body: Mapping[str, Any]) -> dict[str, Any]:
        """The reply of /check."""
        return await self._ready().grammars.check(await by_size(body, parse, CheckRequest, body))

    async def render_chat(self, messages: list[dict[str, Any]], chat: ChatOptions) -> str:
        """The prompt text that `generate` would make of these messages."""
        front = self._ready()
        checked = (await by_size(messages, parse, TokenizeRequest, {"messages": messages})).messages or []
        return await front.threads.run(front.encoder.render, checked, chat, heavy=is_large((messages, vars(chat))))

    async def examine(self, question: Question) -> Finding:
        """What the validator finds in a text, in a process that can be killed."""
        judge = self._ready().judge
        assert judge is not None
        return await judge.examine(question)

    async def abort(self, body: Mapping[str, Any]) -> None:
        """Do what /abort_request does."""
        request, registry = await by_size(body, parse, AbortRequest, body), self._ready().registry
        if request.abort_all:
            registry.abort_all()
        else:
            registry.abort_named(request.rid)

    async def flush_cache(self, timeout_s: float = 0.0) -> None:
        """Empty the prefix cache, waiting this long for the engine to be idle."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + timeout_s
        while not await self._live_core().call("flush_cache"):
            if loop.time() >= deadline:
                raise RequestError("the cache was not flushed, because requests are active; ?timeout= waits for them")
            await asyncio.sleep(_POLL_S)

    async def apply_model(self, function: Callable[[Any], Any]) -> list[Any]:
        """Run a function on the live model in every worker, between two steps."""
        if self._own_process:
            raise EngineError("apply_model needs the core in the caller's process, as `Engine` has it")
        return await self._live_core().call("apply_model", function)

    async def health(self, *, generate: bool = False) -> None:
        """Raise UnavailableError unless the engine serves. With `generate`, prove that it can run the model."""
        if self._live_core().stuck:
            raise UnavailableError("the engine is stuck in a step")
        if generate:
            await self._probe()

    async def model_info(self) -> dict[str, Any]:
        """The reply of /model_info."""
        config, info = self._config, self._ready().info
        return {
            "model_path": config.model_path,
            "served_model_name": config.served_model_name or config.model_path,
            "tokenizer_path": config.tokenizer_path or config.model_path,
            "is_generation": not config.is_embedding,
            "preferred_sampling_params": dict(config.preferred_sampling_params) or None,
            "weight_version": config.revision or "default",
            "has_image_understanding": info.takes_images and self._ready().encoder.images is not None,
            "has_audio_understanding": False,
            "has_thinking": self._ready().encoder.template.habits is not None,
            "model_type": info.model_type,
            "architectures": list(info.architectures),
            "max_model_len": info.context_length,
            "lora_adapters": list(config.lora_paths),
            "default_lora": self._default_lora,
            "tunings": self._tunings,
        }

    async def chat_profile(self) -> ChatProfile:
        """Facts that never change, so a caller may keep them."""
        encoder = self._ready().encoder
        added_tokens, habits = tuple(encoder.tokenizer.get_added_vocab()), encoder.template.habits
        return ChatProfile(
            encoder.template_text, added_tokens, self._sampling_defaults, habits.markers if habits else None
        )

    async def server_info(self) -> dict[str, Any]:
        """The settings, with what the engine chose in place of those left open, and its state."""
        config, front, names = self._config, self._ready(), await self.model_info()
        state = {**dataclasses.asdict(await self._live_core().stats()), "in_flight": len(front.registry)}
        state |= front.registry.held()
        state["held_compiles"] = 0 if config.is_embedding else front.grammars.num_pending
        return {
            **_fields(config),
            **{name: value for name, value in _fields(front.info).items() if name != "vocabulary"},
            **{name: names[name] for name in ("served_model_name", "tokenizer_path")},
            "logit_processors": list(config.logit_processors),
            "lora_paths": dict(config.lora_paths),
            "version": __version__,
            "internal_states": [state],
        }

    async def metrics(self) -> list[Metric]:
        """The engine's metrics, with no prefix to their names."""
        front = self._ready()
        return front.metrics.collect(await self._live_core().stats(), len(front.registry))

    async def _rehearse(self, core: CoreClient, front: FrontEnd, supervisor: asyncio.Future[Any]) -> None:
        assert front.judge is not None
        workers, checker = asyncio.wrap_future(front.grammars.warm_up()), front.judge.warm_up()
        await run_on_own_thread(lambda: startup.rehearse(front.encoder, front.grammars.compiler))
        await checker
        await asyncio.wait([workers, supervisor], return_when=asyncio.FIRST_COMPLETED)
        if core.ending is not None:
            raise ModelError(core.ending)

    async def _supervise(self, core: CoreClient, front: FrontEnd) -> None:
        """End the engine with any part that it cannot do without. Returns once every caller has been told."""
        following = front.following_core
        pool = [] if self._config.is_embedding else [asyncio.wrap_future(front.grammars.ended)]
        parts: list[asyncio.Future[Any]] = [following, *pool]
        await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        if not following.done():
            core.give_up(pool[0].result())
            await asyncio.wait([following])
        if following.cancelled() or following.exception():
            error = None if following.cancelled() else following.exception()
            logger.error("could not follow the core", exc_info=error)
            core.give_up(f"the task that reads its updates ended: {error!r}")
            await front.registry.follow_core()  # No update is left, so it goes straight to failing the requests.

    def _live_core(self) -> CoreClient:
        core = self._core
        if core is not None and core.ending is not None:
            raise UnavailableError(core.ending)
        if core is None or not self._is_started:
            raise UnavailableError("the model is still loading")
        return core

    def _ready(self) -> FrontEnd:
        self._live_core()
        assert self._front is not None
        return self._front

    async def _probe(self) -> None:
        """A busy engine proves itself by its steps, since a probe would have to queue behind the others."""
        core, prompt = self._live_core(), {"input_ids": [0]}
        steps = (await core.stats()).steps
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                while len(self._ready().registry):
                    await asyncio.sleep(_POLL_S)
                    if (await core.stats()).steps > steps:
                        return
                if self._config.is_embedding:
                    await self.encode(prompt)
                else:
                    await self.generate({**prompt, "sampling_params": {"max_new_tokens": 1, "min_new_tokens": 0}})
        except (TimeoutError, EngineError) as error:
            raise UnavailableError(f"the engine could not produce a token: {str(error) or 'timed out'}") from None


def _fields(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}
