"""A request's way from its body to the core and back, once the model is loaded. Start reading at `generate`."""

import asyncio
import random
from collections.abc import Mapping
from typing import Any

from structgen.engine.compile.service import GrammarService
from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError
from structgen.engine.inflight.logprobs import Spell
from structgen.engine.inflight.output import Output
from structgen.engine.inflight.reader import ReplyReader
from structgen.engine.inflight.registry import Registry
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.intake.prepare import PreparedPrompt, Preparer, sample_seed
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
from structgen.host.threads import TextThreads
from structgen_grammars import GrammarCompiler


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
        self.threads = TextThreads()
        self.registry = Registry(config, core, info.max_running_requests, self.metrics)
        self.following_core = asyncio.ensure_future(self.registry.follow_core())  # Ends soon after the core does.
        self._config = config
        self._core = core
        self._preparer = Preparer(config, info, encoder)
        self._grammars = None if compiler is None else GrammarService(config, compiler, self.metrics)
        self._seeds = random.Random(config.random_seed)

    @property
    def grammars(self) -> GrammarService:
        """The compile pool, which only an engine that generates has."""
        if self._grammars is None:
            raise RequestError("this engine was started with --is-embedding, so it serves embeddings only")
        return self._grammars

    async def generate(self, body: Mapping[str, Any], options: GenerateOptions) -> Any:
        """The reply of /generate, or a ReplyReader once nothing but decoding can fail."""
        request = parse_prompt_request(GenerateRequest, body, self._config.preferred_sampling_params)
        batch = Batch(request)
        n, compiler = batch.pick("sampling_params", 0).n, self.grammars.compiler
        inflight = self._enter(request, batch, n)
        try:
            items = split_request(request, batch, options)
            seeds = self._draw_seeds(items)
            if num_images := sum(len(item.images) for item in items):
                self.registry.admit_images(inflight, num_images)
            if request.stream:
                intervals = (item.params.stream_interval or self._config.stream_interval for item in items)
                inflight.stream_intervals = [interval for interval in intervals for _ in range(n)]
            if prompts := await inflight.unless_ended(self._prepare(items, options)):
                self._submit(inflight, prompts, seeds, options)
            else:  # The request has ended already, unless a closing compile pool cancelled the work.
                self.registry.abort(inflight)
            spell, is_batch = self._speller(request, options), batch.is_batch or n > 1
            delta = self._config.incremental_streaming_output if options.incremental is None else options.incremental
            reader = ReplyReader(inflight, self.registry, compiler, self.threads, self.metrics, spell, is_batch, delta)
            if not request.stream:
                return await reader.whole()
            may_refuse = any(prompt.core_may_refuse for prompt in prompts or ())
            await inflight.wait_for(lambda: not may_refuse or inflight.each_prompt_started(n))
            return reader
        except BaseException:
            self.registry.hang_up(inflight)
            raise

    async def encode(self, body: Mapping[str, Any]) -> dict[str, Any] | list[dict[str, Any]]:
        """The reply of /encode."""
        if not self._config.is_embedding:
            raise RequestError("this engine generates text; start it with --is-embedding to get embeddings")
        request = parse_prompt_request(EncodeRequest, body)
        batch = Batch(request)
        inflight = self._enter(request, batch, 1)
        try:
            await inflight.unless_ended(self._submit_embeddings(inflight, batch))
            await inflight.wait_for(lambda: not inflight.unfinished)
        finally:
            self.registry.hang_up(inflight)
        if any(sample.embedding is None for sample in inflight.samples):
            raise RequestError("the request was aborted", "rid")
        replies = [sample.embedding_reply() for sample in inflight.samples]
        return replies if batch.is_batch else replies[0]

    def close(self) -> None:
        """Stop the compile workers and the threads. Blocks."""
        if self._grammars is not None:
            self._grammars.close()
        self.threads.close()

    def _enter(self, request: PromptRequest, batch: Batch, n: int) -> InflightRequest:
        if request.rid:
            batch.pick("rid", 0)  # Refuses a list of ids that is not as long as the batch.
        self.registry.check_room(len(batch.prompts), n, batch.input_name if batch.is_batch else "sampling_params.n")
        return self.registry.enter(request.rid, len(batch.prompts), n, is_batch=batch.is_batch)

    def _draw_seeds(self, items: list[Item]) -> list[int]:
        given = (item.params.sampling_seed for item in items)
        return [self._seeds.getrandbits(63) if seed is None else seed for seed in given]

    async def _prepare(self, items: list[Item], options: GenerateOptions) -> list[PreparedPrompt]:
        """Tokenize and check each prompt, then compile its constraint."""
        heavy = any(item.images for item in items) or is_long([item.prompt for item in items])
        prompts = await self.threads.run(self._preparer.prepare, items, options.chat, heavy=heavy)
        await self.grammars.attach(prompts)
        return prompts

    def _submit(
        self, inflight: InflightRequest, prompts: list[PreparedPrompt], seeds: list[int], options: GenerateOptions
    ) -> None:
        vocabulary = self.grammars.compiler.vocabulary
        shown = {vocabulary.markers[name] for name in options.shown_tokens if name in vocabulary.markers}
        specs, streams = [], inflight.stream_intervals is not None
        for sample in inflight.samples:
            if sample.finish_reason is None:
                prompt, number = divmod(sample.index, prompts[0].item.params.n)
                sample.prepared = prompts[prompt]
                sample.output = Output(sample.prepared, vocabulary, shown)
                specs.append(sample.prepared.spec(sample.core_id, sample_seed(seeds[prompt], number), streams))
        self._core.send(Submit(specs))
        for prepared in prompts:
            prepared.images = ()  # The core has the pixels now.

    async def _submit_embeddings(self, inflight: InflightRequest, batch: Batch) -> None:
        params = SamplingParams(max_new_tokens=0)
        items = [Item(prompt, batch.prompt_param(index), params) for index, prompt in enumerate(batch.prompts)]
        prompts = await self.threads.run(self._preparer.prepare_embeddings, items, heavy=is_long(batch.prompts))
        specs = []
        for sample, prepared in zip(inflight.samples, prompts, strict=True):
            if sample.finish_reason is None:
                sample.prepared = prepared
                specs.append(SampleSpec(sample.core_id, prepared.prompt_ids, Sampling(max_new_tokens=0), embed=True))
        self._core.send(Submit(specs))

    def _speller(self, request: GenerateRequest, options: GenerateOptions) -> Spell:
        token_bytes = self.grammars.compiler.vocabulary.token_bytes
        if options.token_bytes:
            return token_bytes
        if request.return_text_in_logprobs:
            return lambda token_id: token_bytes(token_id).decode("utf-8", "replace")
        return lambda token_id: None
