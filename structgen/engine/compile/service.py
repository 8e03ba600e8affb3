"""Awaiting the compile pool, with its failures as request errors."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

from structgen.engine.compile.pool import CompilePool, PoolFullError
from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError, UnavailableError
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.intake.split import constraint_text
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.requests import CheckRequest
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, Lowered

T = TypeVar("T")


class GrammarService:
    """Lives on the event loop. Cancelling a wait cancels the compile, unless another request shares it."""

    def __init__(self, config: EngineConfig, compiler: GrammarCompiler, metrics: EngineMetrics) -> None:
        self.compiler = compiler
        self._max_pending = config.max_pending_compiles
        self._max_source_chars = config.max_source_chars
        self._metrics = metrics
        self._pool = CompilePool(
            compiler,
            workers=config.compile_workers,
            timeout_s=config.compile_timeout,
            max_pending=self._max_pending,
            on_compile=metrics.compile_seconds.observe,
        )
        self.close = self._pool.close

    async def attach(self, prompts: list[PreparedPrompt]) -> None:
        """Give each prompt its grammar. One at a time, so that a large batch cannot fill the pool."""
        lowered: dict[tuple[Constraint, bool], Lowered] = {}
        for prepared in prompts:
            item = prepared.item
            if item.constraint is None:
                continue
            wanted = (item.constraint, item.params.finish_within_budget)
            if wanted not in lowered:
                lowered[wanted] = await self._lower(*wanted, item.constraint_param)
            prepared.lowered = lowered[wanted]
            if prepared.lowered.needs_source and item.source is None:
                raise RequestError("is required, because the schema has x-verbatim strings", "source")
            if (size := len(prepared.source or "")) > self._max_source_chars:
                raise RequestError(
                    f"has {size} characters; --max-source-chars allows {self._max_source_chars}", "source"
                )

    async def check(self, request: CheckRequest) -> dict[str, Any]:
        """The report of /check."""
        text = constraint_text(request.json_schema, "json_schema")
        options = request.model_dump(exclude={"json_schema"})
        return await self._wait(self._submit(lambda: self._pool.check(text, **options)), "json_schema")

    async def _lower(self, constraint: Constraint, for_budget: bool, param: str) -> Lowered:
        future = self._submit(lambda: self._pool.lower(constraint, for_budget))
        if future.done():
            self._metrics.grammar_hits.inc()
        return await self._wait(future, param)

    def _submit(self, submit: Callable[[], concurrent.futures.Future[T]]) -> concurrent.futures.Future[T]:
        try:
            return submit()
        except PoolFullError:
            cause = f"too many grammars wait to be compiled (--max-pending-compiles {self._max_pending})"
            raise UnavailableError(cause) from None

    async def _wait(self, future: concurrent.futures.Future[T], param: str) -> T:
        try:
            return future.result() if future.done() else await asyncio.wrap_future(future)
        except GrammarError as error:
            details = {"kind": type(error).__name__, "pointer": error.pointer, "keyword": error.keyword}
            raise RequestError(str(error), param, details=details) from None
        except Exception as error:
            raise EngineError(f"could not be compiled: {error}", param) from error
