"""A request's way from its body to the core, once the model is loaded."""

import asyncio
import random
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from structgen.engine.compile.service import GrammarService
from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError
from structgen.engine.inflight.logprobs import Spell
from structgen.engine.inflight.output import Output
from structgen.engine.inflight.reader import ReplyReader
from structgen.engine.inflight.registry import Registry
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.sample import Sample
from structgen.engine.intake.prepare import Preparer, sample_seed
from structgen.engine.intake.prompts import PromptEncoder, is_long
from structgen.engine.intake.split import Batch, Item, split_request
from structgen.engine.ipc.client import CoreClient
from structgen.engine.ipc.messages import CoreInfo, SampleSpec, Sampling, Submit
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.requests import (
    EncodeRequest,
    GenerateOptions,
    GenerateRequest,
    PromptRequest,
    parse_prompt_request,
)
from structgen.engine.wire.sampling_params import SamplingParams
from structgen.host.priority import lower_thread_priority
from structgen_grammars import GrammarCompiler

__all__ = ["FrontEnd"]

T = TypeVar("T")

_THREADS = 4
_HEAVY_THREADS = 2  # A decoded photograph, or a book being tokenized, takes hundreds of megabytes.


class FrontEnd:
    """Lives on the event loop, and sends all slow work to threads or to the compile pool."""

    def __init__(
        self,
        config: EngineConfig,
        core: CoreClient,
        info: CoreInfo,
        encoder: PromptEncoder,
        compiler: GrammarCompiler | None,
    ) -> None:
        self.info = info
        self.encoder = encoder
        self.metrics = EngineMetrics()
        self.registry = Registry(config, info.max_running_requests, core.send, self.metrics)
        self.preparer = Preparer(config, info, encoder)
        self._config = config
        self._send = core.send
        self._grammars = None if compiler is None else GrammarService(config, compiler, self.metrics)
        self._seeds = random.Random(config.random_seed)
        self._threads = ThreadPoolExecutor(_THREADS, "structgen-text", lower_thread_priority)
        self._heavy_threads = ThreadPoolExecutor(_HEAVY_THREADS, "structgen-heavy", lower_thread_priority)
        core.on_update, core.on_end = self.registry.route, self.registry.fail_all

    @property
    def grammars(self) -> GrammarService:
        """The compile pool, which only an engine that generates has."""
        if self._grammars is None:
            raise RequestError("this engine was started with --is-embedding, so it serves embeddings only")
        return self._grammars

    async def off_loop(self, function: Callable[..., T], *arguments: Any, heavy: bool = False) -> T:
        """Run work on a thread. Long documents and images have threads of their own, so short prompts never wait."""
        threads = self._heavy_threads if heavy else self._threads
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    async def generate(self, body: Mapping[str, Any], options: GenerateOptions) -> Any:
        """The reply of /generate, or a ReplyReader once nothing but decoding can fail."""
        request = parse_prompt_request(GenerateRequest, body, self._config.preferred_sampling_params)
        batch = Batch(request)
        n = batch.pick("sampling_params", 0).n
        spell = self._speller(request, options)
        inflight = self._enter(request, batch, n)
        delta = self._config.incremental_streaming_output if options.incremental is None else options.incremental
        reader = ReplyReader(inflight, self._judge, spell, is_batch=batch.is_batch or n > 1, delta=delta)
        try:
            items = split_request(request, batch, options)
            if request.stream:
                intervals = (item.params.stream_interval or self._config.stream_interval for item in items)
                inflight.stream_intervals = [interval for interval in intervals for _ in range(n)]
            await inflight.prepare(self._submit(inflight, items, self._draw_seeds(items), options))
            if not request.stream:
                return await reader.whole()
            if any(sample.prepared and sample.prepared.core_may_refuse for sample in inflight.samples):
                await inflight.wait_for(lambda: inflight.each_prompt_started(n))
            return reader
        except BaseException:
            inflight.hang_up()
            raise

    async def encode(self, body: Mapping[str, Any]) -> dict[str, Any] | list[dict[str, Any]]:
        """The reply of /encode."""
        if not self._config.is_embedding:
            raise RequestError("this engine generates text; start it with --is-embedding to get embeddings")
        request = parse_prompt_request(EncodeRequest, body)
        batch = Batch(request)
        inflight = self._enter(request, batch, 1)
        try:
            await inflight.prepare(self._submit_embeddings(inflight, batch))
            await inflight.wait_for(lambda: not inflight.unfinished)
        finally:
            inflight.hang_up()
        if any(sample.embedding is None for sample in inflight.samples):
            raise RequestError("the request was aborted", "rid")
        replies = [sample.embedding_reply() for sample in inflight.samples]
        return replies if batch.is_batch else replies[0]

    def close(self) -> None:
        """Stop the compile workers and the threads. Blocks."""
        if self._grammars is not None:
            self._grammars.close()
        self._threads.shutdown(wait=False)
        self._heavy_threads.shutdown(wait=False)

    def _enter(self, request: PromptRequest, batch: Batch, n: int) -> InflightRequest:
        if request.rid:
            batch.pick("rid", 0)
        self.registry.check_room(len(batch.prompts), n, batch.input_name if batch.is_batch else "sampling_params.n")
        return self.registry.enter(request.rid, len(batch.prompts), n, is_batch=batch.is_batch)

    def _draw_seeds(self, items: list[Item]) -> list[int]:
        given = (item.params.sampling_seed for item in items)
        return [self._seeds.getrandbits(63) if seed is None else seed for seed in given]

    async def _submit(
        self, inflight: InflightRequest, items: list[Item], seeds: list[int], options: GenerateOptions
    ) -> None:
        if num_images := sum(len(item.images) for item in items):
            self.registry.admit_images(inflight, num_images)
        heavy = num_images > 0 or is_long([item.prompt for item in items])
        prompts = await self.off_loop(self.preparer.prepare, items, options.chat, heavy=heavy)
        await self.grammars.attach(prompts)
        vocabulary = self.grammars.compiler.vocabulary
        shown = {vocabulary.markers[name] for name in options.shown_tokens if name in vocabulary.markers}
        specs, streams = [], inflight.stream_intervals is not None
        for sample in inflight.samples:
            if sample.finish_reason is None:
                prompt, number = divmod(sample.index, items[0].params.n)
                sample.prepared = prompts[prompt]
                sample.output = Output(sample.prepared, vocabulary, shown)
                specs.append(sample.prepared.spec(sample.core_id, sample_seed(seeds[prompt], number), streams))
        self._send(Submit(specs))
        for prepared in prompts:
            prepared.images = ()  # The core has the pixels now.

    async def _submit_embeddings(self, inflight: InflightRequest, batch: Batch) -> None:
        params = SamplingParams(max_new_tokens=0)
        items = [Item(prompt, batch.prompt_param(index), params) for index, prompt in enumerate(batch.prompts)]
        prompts = await self.off_loop(self.preparer.prepare_embeddings, items, heavy=is_long(batch.prompts))
        specs = []
        for sample, prepared in zip(inflight.samples, prompts, strict=True):
            if sample.finish_reason is None:
                sample.prepared = prepared
                specs.append(SampleSpec(sample.core_id, prepared.prompt_ids, Sampling(max_new_tokens=0), embed=True))
        self._send(Submit(specs))

    async def _judge(self, samples: list[Sample]) -> None:
        constrained = [sample for sample in samples if sample.prepared and sample.prepared.lowered]
        if not constrained:
            return

        def judge_all() -> None:
            for sample in constrained:
                sample.judge(self.grammars.compiler)

        await self.off_loop(judge_all)
        for sample in constrained:
            if not sample.verdict["valid"] and sample.finish_reason:
                self.metrics.invalid.labels(sample.finish_reason["type"]).inc()

    def _speller(self, request: GenerateRequest, options: GenerateOptions) -> Spell:
        token_bytes = self.grammars.compiler.vocabulary.token_bytes
        if options.token_bytes:
            return token_bytes
        if request.return_text_in_logprobs:
            return lambda token_id: token_bytes(token_id).decode("utf-8", "replace")
        return lambda token_id: None
