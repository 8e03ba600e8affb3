"""A request's way from its body to the core and back, once the model is loaded. Start reading at `generate`."""

import asyncio
import random
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from structgen.engine.compile.service import GrammarService
from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError
from structgen.engine.inflight.logprobs import Spell
from structgen.engine.inflight.output import Output
from structgen.engine.inflight.reader import ReplyReader
from structgen.engine.inflight.registry import Registry
from structgen.engine.inflight.request import InflightRequest
from structgen.engine.inflight.sample import Sample
from structgen.engine.intake.familiar import FamiliarChats
from structgen.engine.intake.prepare import PreparedPrompt, Preparer, sample_seed
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.intake.split import Batch, Item, split_request
from structgen.engine.ipc.client import CoreClient
from structgen.engine.ipc.messages import CoreInfo, SampleSpec, Sampling
from structgen.engine.metrics import EngineMetrics
from structgen.engine.verdict.judge import Judge
from structgen.engine.wire.requests import (
    EncodeRequest,
    GenerateOptions,
    GenerateRequest,
    PromptRequest,
    parse_prompt_request,
)
from structgen.engine.wire.sampling_params import SamplingParams
from structgen.engine.wire.sizes import aside_if, by_size, is_large
from structgen.host.pacing import paced
from structgen.host.threads import TextThreads
from structgen_grammars import GrammarCompiler

_MOST_TOKEN_TEXTS = 1 << 14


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
        self._familiar = FamiliarChats(encoder.reuses_opening)
        self._grammars = None if compiler is None else GrammarService(config, compiler, self.metrics)
        self.judge = None if compiler is None else Judge(compiler, self.threads)
        self._seeds = random.Random(config.random_seed)
        self._token_text = lru_cache(_MOST_TOKEN_TEXTS)(partial(_token_text, compiler))

    @property
    def grammars(self) -> GrammarService:
        """The compile pool, which only an engine that generates has."""
        if self._grammars is None:
            raise RequestError("this engine was started with --is-embedding, so it serves embeddings only")
        return self._grammars

    async def generate(self, body: Mapping[str, Any], options: GenerateOptions) -> Any:
        """The reply of /generate, or a ReplyReader once nothing but decoding can fail."""
        large = is_large((body, options.constraint and options.constraint.text, vars(options.chat)))
        preferred = self._config.preferred_sampling_params
        request = await aside_if(large, parse_prompt_request, GenerateRequest, body, preferred)
        if request.chat_template_kwargs:
            options = replace(options, chat=replace(options.chat, template_kwargs=request.chat_template_kwargs))
        batch = Batch(request)
        n, spell = batch.pick("sampling_params", 0).n, self._speller(request, options)
        inflight = self._enter(request, batch, n)
        try:
            items = await aside_if(large, split_request, request, batch, options)
            seeds = self._draw_seeds(items)
            if num_images := sum(len(item.images) for item in items):
                self.registry.admit_images(inflight, num_images)
            if request.stream:
                intervals = (item.params.stream_interval or self._config.stream_interval for item in items)
                inflight.stream_intervals = [interval for interval in intervals for _ in range(n)]
            if prompts := await inflight.unless_ended(self._prepare(items, options, large)):
                self._submit(inflight, prompts, seeds, options)
            else:  # The request has ended already, unless a closing compile pool cancelled the work.
                self.registry.abort(inflight)
            assert self.judge is not None
            is_batch, delta = batch.is_batch or n > 1, self._streams_deltas(request, options)
            reader = ReplyReader(inflight, self.registry, self.judge, self.metrics, spell, is_batch, delta)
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
        request = await by_size(body, parse_prompt_request, EncodeRequest, body)
        batch = Batch(request)
        inflight = self._enter(request, batch, 1)
        try:
            await inflight.unless_ended(self._submit_embeddings(inflight, batch))
            await inflight.wait_for(lambda: not inflight.unfinished)
        finally:
            self.registry.hang_up(inflight)
        if any(sample.embedding is None for sample in inflight.samples):
            raise RequestError("the request was aborted", "rid")
        replies = [sample.embedding_reply() async for sample in paced(inflight.samples)]
        return replies if batch.is_batch else replies[0]

    def close(self) -> None:
        """Stop the compile workers and the threads. Blocks."""
        if self._grammars is not None:
            self._grammars.close()
        if self.judge is not None:
            self.judge.close()
        self.threads.close()

    def _enter(self, request: PromptRequest, batch: Batch, n: int) -> InflightRequest:
        if request.rid:
            batch.pick("rid", 0)  # Refuses a list of ids that is not as long as the batch.
        self.registry.check_room(len(batch.prompts), n, batch.input_name if batch.is_batch else "sampling_params.n")
        return self.registry.enter(request.rid, len(batch.prompts), n, is_batch=batch.is_batch)

    def _draw_seeds(self, items: list[Item]) -> list[int]:
        given = (item.params.sampling_seed for item in items)
        return [self._seeds.getrandbits(63) if seed is None else seed for seed in given]

    async def _prepare(self, items: list[Item], options: GenerateOptions, large: bool) -> list[PreparedPrompt]:
        """Tokenize and check each prompt, then compile its constraint."""
        heavy = large or any(item.images or item.params.stop_regex for item in items)
        if not heavy and self._familiar.note(items, options.chat):
            prompts = self._preparer.prepare(items, options)
        else:
            prompts = await self.threads.run(self._preparer.prepare, items, options, heavy=heavy)
        await self.grammars.attach(prompts)
        return prompts

    def _submit(
        self, inflight: InflightRequest, prompts: list[PreparedPrompt], seeds: list[int], options: GenerateOptions
    ) -> None:
        vocabulary = self.grammars.compiler.vocabulary
        streams, n = inflight.stream_intervals is not None, prompts[0].item.params.n

        def spec_of(sample: Sample) -> SampleSpec:
            prompt, number = divmod(sample.index, n)
            sample.output = Output(prompts[prompt], vocabulary, options)
            spec = prompts[prompt].spec(sample.core_id, sample_seed(seeds[prompt], number), streams)
            return replace(spec, request=inflight.samples[0].core_id) if sample.index else spec

        self.registry.submit(inflight, prompts, spec_of)

    async def _submit_embeddings(self, inflight: InflightRequest, batch: Batch) -> None:
        params, sampling = SamplingParams(max_new_tokens=0), Sampling(max_new_tokens=0)

        def prepare() -> list[PreparedPrompt]:
            items = [Item(prompt, batch.prompt_param(index), params) for index, prompt in enumerate(batch.prompts)]
            return self._preparer.prepare_embeddings(items)

        def spec_of(sample: Sample) -> SampleSpec:
            prompt_ids, request = prompts[sample.index].prompt_ids, inflight.samples[0].core_id
            return SampleSpec(sample.core_id, prompt_ids, sampling, embed=True, request=request)

        prompts = await self.threads.run(prepare, heavy=is_large(batch.prompts))
        self.registry.submit(inflight, prompts, spec_of)

    def _streams_deltas(self, request: GenerateRequest, options: GenerateOptions) -> bool:
        wishes = (options.incremental, request.incremental_streaming_output)
        return next((wish for wish in wishes if wish is not None), self._config.incremental_streaming_output)

    def _speller(self, request: GenerateRequest, options: GenerateOptions) -> Spell:
        token_bytes = self.grammars.compiler.vocabulary.token_bytes
        if options.token_bytes:
            return token_bytes
        return self._token_text if request.return_text_in_logprobs else lambda token_id: None


def _token_text(compiler: GrammarCompiler | None, token_id: int) -> str:
    assert compiler is not None
    return compiler.vocabulary.token_bytes(token_id).decode("utf-8", "replace")
