"""The core's loop: commands in, steps, events out."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

import torch

from structgen.engine.config import EngineConfig
from structgen.engine.core.embedding import EmbeddingStepper
from structgen.engine.core.sampling.processors import LogitProcessors
from structgen.engine.core.stepper import Stepper
from structgen.engine.ipc.messages import Abort, Call, CallResult, Command, CoreInfo, Emit, Shutdown, Submit
from structgen.engine.rehearsal import rehearse_masks
from structgen.host.memory import trim
from structgen.models.errors import ModelError
from structgen.models.loading import load_model
from structgen.models.options import ModelOptions
from structgen.models.tokenizer import load_tokenizer
from structgen_grammars import GrammarCompiler, Vocabulary

_IDLE_CHECK_S = 1.0

_Message = Abort | Call | Shutdown | Callable[[], None]


class EngineCore:
    """Loads the model, then serves commands. Construct and run it on one thread; `send` from any."""

    def __init__(self, config: EngineConfig, emit: Emit, *, rehearse: bool = False) -> None:
        self._emit = emit
        self._inbox: SimpleQueue[_Message] = SimpleQueue()
        processors = LogitProcessors(config.logit_processors)
        tokenizer = load_tokenizer(
            config.tokenizer_path or config.model_path,
            revision=config.revision,
            trust_remote_code=config.trust_remote_code,
        )
        model = self._model = load_model(_model_options(config))
        try:
            vocab_size = min(model.vocab_size, len(tokenizer))
            candidates = dict.fromkeys([*model.eos_token_ids, tokenizer.eos_token_id])
            eos_token_ids = tuple(token for token in candidates if token is not None and token < vocab_size)
            self._work: Stepper | EmbeddingStepper
            vocabulary = None
            if config.is_embedding:
                self._work = EmbeddingStepper(config, model, self._inbox.put, emit)
            else:
                vocabulary = _read_vocabulary(config, tokenizer, vocab_size, eos_token_ids)
                compiler = GrammarCompiler(vocabulary, backend=config.grammar_backend)
                compiler.warm_up()
                if rehearse:
                    rehearse_masks(compiler)
                with torch.inference_mode():
                    self._work = Stepper(config, model, compiler, processors, self._inbox.put, emit)
        except BaseException:
            model.close()
            raise
        sizes = self._work.sizes
        self.info = CoreInfo(
            vocab_size=vocab_size,
            eos_token_ids=eos_token_ids,
            context_length=sizes.context_length,
            max_running_requests=sizes.num_slots,
            max_total_tokens=self._work.max_total_tokens,
            chunked_prefill_size=sizes.chunk_size,
            page_size=sizes.page_size,
            device=str(model.device),
            dtype=str(model.dtype).removeprefix("torch."),
            model_type=model.config.model_type,
            architectures=tuple(model.config.architectures or ()),
            cuda_graphs=self._work.num_graphs,
            takes_images=model.takes_images,
            vocabulary=vocabulary,
        )
        trim()  # Loading has freed many layers' worth of memory.

    def send(self, command: Command) -> None:
        if isinstance(command, Submit):
            self._work.submit(command.specs)
        else:
            self._inbox.put(command)

    def run(self) -> None:
        """Serve until Shutdown. An exception here means that the engine is dead."""
        work = self._work
        try:
            with torch.inference_mode():
                while self._serve_commands():
                    work.step()
                    work.check_alive()
                work.finish_step()
            for core_id in work.core_ids:
                work.abort(core_id)
            work.report()
        finally:
            work.close()
            self._model.close()

    def _serve_commands(self) -> bool:
        """Carry out commands until none is left and there is a step to run. False on Shutdown."""
        work = self._work
        while not (self._inbox.empty() and work.has_work):
            if self._inbox.empty():
                work.report()
                work.audit_if_idle()
            match self._next_command():
                case Abort(ids):
                    for core_id in ids:
                        work.abort(core_id)
                case Call() as call:
                    if call.action != "stats":
                        work.finish_step()
                    work.report()
                    self._emit([self._answer(call)])
                case Shutdown():
                    return False
                case function:
                    function()
        return True

    def _next_command(self) -> _Message:
        try:
            return self._inbox.get(timeout=_IDLE_CHECK_S)
        except Empty:
            self._work.check_alive()
            return self._model.check_alive

    def _answer(self, call: Call) -> CallResult:
        if call.action == "stats":
            return CallResult(call.id, self._work.stats())
        if call.action == "flush_cache":
            idle = not self._work.core_ids
            if idle:
                self._work.reset(model_changed=False)
            return CallResult(call.id, idle)
        assert call.function is not None
        try:
            value: Any = self._model.apply(call.function)
        except Exception as error:
            return CallResult(call.id, error=error)
        finally:
            self._work.reset(model_changed=True)  # Even a function that raised may have changed something.
        return CallResult(call.id, value)


def _read_vocabulary(config: EngineConfig, tokenizer: Any, size: int, eos_token_ids: tuple[int, ...]) -> Vocabulary:
    """The one that all of the engine uses."""
    try:
        vocabulary = Vocabulary.from_tokenizer(tokenizer, size, eos_token_ids)
    except ValueError as error:
        raise ModelError(f"grammars cannot be compiled for {config.model_path}: {error}") from error
    vocabulary.token_bytes(size // 2)  # Builds the table now, for every copy, and not in the first reply's time.
    return vocabulary


def _model_options(config: EngineConfig) -> ModelOptions:
    return ModelOptions(
        model_path=config.model_path,
        revision=config.revision,
        trust_remote_code=config.trust_remote_code,
        load_format=config.load_format,
        dtype=config.dtype,
        quantization=config.quantization,
        device=config.device,
        random_seed=config.random_seed,
        deterministic=config.enable_deterministic_inference,
        kv_cache_dtype=config.kv_cache_dtype,
        tp_size=config.tp_size,
        is_embedding=config.is_embedding,
        lora_paths=config.lora_paths,
        max_lora_rank=config.max_lora_rank,
        pool_is_sized=bool(config.max_total_tokens or config.mem_fraction_static),
    )
