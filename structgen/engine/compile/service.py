"""Awaiting the compile pool, with its failures as request errors."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from structgen.engine.compile.pool import CompilePool, PoolFullError
from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.intake.split import constraint_text
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.requests import CheckRequest
from structgen.engine.wire.sizes import by_size
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, Lowered
from structgen_grammars.check.trial import Instance, Trial

MAX_INSTANCE_CHARS = 4_000_000  # In all. They are hashed on the event loop, and pickled for a worker.


class GrammarService:
    """Lives on the event loop. Cancelling a wait cancels the compile, unless another request shares it."""

    def __init__(self, config: EngineConfig, compiler: GrammarCompiler, metrics: EngineMetrics) -> None:
        self.compiler = compiler
        self._config = config
        self._pool = CompilePool(
            compiler,
            workers=config.compile_workers,
            timeout_s=config.compile_timeout,
            max_pending=config.max_pending_compiles,
            on_compile=metrics.compile_seconds.observe,
            on_hit=metrics.grammar_hits.inc,
        )
        self.close = self._pool.close
        self.warm_up = self._pool.warm_up
        self.ended = self._pool.ended

    @property
    def num_pending(self) -> int:
        """How many different constraints are being compiled, or wait to be."""
        return self._pool.num_pending

    async def attach(self, prompts: list[PreparedPrompt]) -> None:
        """Give each prompt its grammar. One at a time, so that a large batch cannot fill the pool."""
        lowered: dict[tuple[Constraint, bool], Lowered] = {}
        bytes_left = self._config.max_batch_grammar_bytes
        for prepared in prompts:
            item = prepared.item
            if item.constraint is None:
                continue
            wanted = (item.constraint, item.params.finish_within_budget)
            if wanted not in lowered:
                if lowered:
                    await asyncio.sleep(0)  # Thousands that are all cached would hold the loop.
                lowered[wanted] = await self._lower(*wanted, item.constraint_param)
                if (bytes_left := bytes_left - lowered[wanted].size_bytes) < 0:
                    limit = f"--max-batch-grammar-bytes allows ({self._config.max_batch_grammar_bytes})"
                    raise RequestError(f"the request's grammars take more memory than {limit}", item.constraint_param)
            prepared.lowered = lowered[wanted]
            if (thought := prepared.thought) and thought.is_apart:
                thought.grammar = await self._lower(thought.constraint, False, "chat_template_kwargs")
            if prepared.lowered.needs_source and item.source is None:
                raise RequestError("is required, because the schema has x-verbatim strings", "source")
            size, most = len(prepared.source or ""), self._config.max_source_chars
            if size > most:
                raise RequestError(f"has {size} characters; --max-source-chars allows {most}", "source")

    async def check(self, request: CheckRequest) -> dict[str, Any]:
        """The report of /check."""
        kind = request.chosen_field()
        constraint, trial = await by_size(request, _trial_of, request, kind)
        with self._errors_of(kind):
            result = await asyncio.wrap_future(self._pool.check(constraint, trial))
        is_asked = trial.instances or trial.num_outputs
        return {
            name: value for name, value in result.items() if is_asked or name not in ("passed", "instances", "fuzz")
        }

    async def _lower(self, constraint: Constraint, for_budget: bool, param: str) -> Lowered:
        with self._errors_of(param):
            future = self._pool.lower(constraint, for_budget)
            return future.result() if future.done() else await asyncio.wrap_future(future)

    @contextlib.contextmanager
    def _errors_of(self, param: str) -> Iterator[None]:
        try:
            yield
        except PoolFullError:
            limit = f"--max-pending-compiles {self._config.max_pending_compiles}"
            raise UnavailableError(f"too many grammars wait to be compiled ({limit})") from None
        except GrammarError as error:
            details = {"kind": type(error).__name__, "pointer": error.pointer, "keyword": error.keyword}
            raise RequestError(str(error), param, details=details) from None
        except UnavailableError as error:
            raise UnavailableError(error.cause, param) from None
        except Exception as error:
            raise EngineError(f"could not be compiled: {error}", param) from error


def _trial_of(request: CheckRequest, kind: str) -> tuple[Constraint, Trial]:
    options = request.model_dump(include={"whitespace", "key_order", "extra_keys"}, exclude_unset=True)
    constraint = Constraint(kind, constraint_text(getattr(request, kind), kind), **options)
    return constraint, Trial(tuple(_instances_of(request)), request.fuzz, request.seed, frozenset(options))


def _instances_of(request: CheckRequest) -> Iterator[Instance]:
    num_chars = 0
    for expected in ("valid", "invalid"):
        for index, given in enumerate(getattr(request, expected)):
            text = constraint_text(given, place := f"{expected}[{index}]")
            if (num_chars := num_chars + len(text)) > MAX_INSTANCE_CHARS:
                raise RequestError(f"takes the instances past the limit of {MAX_INSTANCE_CHARS} characters", place)
            yield Instance(expected, text)
