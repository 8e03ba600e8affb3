"""The engine for use inside a Python program."""

import asyncio
import concurrent.futures
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Self, TypeVar

from structgen.engine.async_engine import AsyncEngine
from structgen.engine.config import EngineConfig, configure
from structgen.engine.errors import ConfigError, RequestError, UnavailableError
from structgen.engine.inflight.reader import ReplyReader
from structgen.engine.ipc.links import CORE_THREAD
from structgen.engine.wire.lazy import plain
from structgen.engine.wire.requests import EncodeRequest, GenerateRequest, PromptRequest
from structgen.engine.wire.sampling_params import SamplingParams
from structgen.engine.wire.validation import suggest

T = TypeVar("T")

_ALIASES = {"tp": "tp_size", "tensor_parallel_size": "tp_size"}
_LOADING = threading.Lock()  # transformers changes global state while it imports and loads.


class Engine:
    """A loaded model. Its methods block, and any number of threads may call them at once to share its batches.

    `flags` are the launch flags in snake_case. A faulty one raises ConfigError and a model that cannot be loaded
    ModelError. A faulty request raises RequestError, which is a ValueError; other failures raise EngineError.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **flags: Any) -> None:
        if model is not None and "model_path" in flags:
            raise ConfigError("model_path: is given twice")
        settings = {_ALIASES.get(name, name): _plain(value) for name, value in {"model_path": model, **flags}.items()}
        self._engine = AsyncEngine(configure(EngineConfig, settings), own_process=False)
        self._loop = _LoopThread()
        self._finalizer = weakref.finalize(self, self._loop.stop, self._engine.close)
        try:
            with _LOADING:
                self._loop.run(self._engine.start())
        except BaseException:
            self.close()
            raise

    def generate(self, text: str | list[str] | None = None, sampling_params: Any = None, **fields: Any) -> Any:
        """The reply of /generate, whose other fields are keywords here. A list of prompts gives a list.

        With `stream=True`, an iterator of the events. Closing or dropping it aborts the request.
        """
        body = _known(GenerateRequest, {"text": text, "sampling_params": sampling_params, **fields})
        reply = self._loop.run(self._engine.generate(body))
        return _BlockingEvents(self, self._loop, reply) if isinstance(reply, ReplyReader) else plain(reply)

    def encode(self, text: str | list[str] | None = None, **fields: Any) -> Any:
        """The reply of /encode. The engine needs `is_embedding=True`."""
        return plain(self._loop.run(self._engine.encode(_known(EncodeRequest, {"text": text, **fields}))))

    def tokenize(self, prompt: str | list[str] | None = None, **fields: Any) -> dict[str, Any]:
        """The reply of /tokenize."""
        return self._loop.run(self._engine.tokenize({"prompt": prompt, **fields}))

    def detokenize(self, tokens: list[int] | list[list[int]], **fields: Any) -> dict[str, Any]:
        """The reply of /detokenize."""
        return self._loop.run(self._engine.detokenize({"tokens": tokens, **fields}))

    def check(self, json_schema: Any = None, **options: Any) -> dict[str, Any]:
        """The reply of /check."""
        return self._loop.run(self._engine.check({"json_schema": json_schema, **options}))

    def abort(self, rid: str = "", *, abort_all: bool = False) -> None:
        """End a request, which then returns the text that it has."""
        self._loop.run(self._engine.abort({"rid": rid, "abort_all": abort_all}))

    def model_info(self) -> dict[str, Any]:
        """The reply of /model_info."""
        return self._loop.run(self._engine.model_info())

    def server_info(self) -> dict[str, Any]:
        """The settings in force and the engine's state, as in /server_info."""
        return self._loop.run(self._engine.server_info())

    def apply_model(self, function: Callable[[Any], T]) -> list[T]:
        """Run `function(model)` on the live model in every worker, between two steps, and return the results."""
        return self._loop.run(self._engine.apply_model(function))

    def flush_cache(self, timeout: float = 0.0) -> None:
        """Empty the prefix cache. Raises RequestError if requests are still active after `timeout` seconds."""
        self._loop.run(self._engine.flush_cache(timeout))

    def close(self) -> None:
        """Free the model. Calls in flight get an error. Also done when the engine is dropped, and at exit."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _known(model: type[PromptRequest], body: dict[str, Any]) -> dict[str, Any]:
    """HTTP clients send fields that we do not know, but in Python one is a misspelt keyword."""
    for name in body.keys() - model.model_fields.keys():
        hint = "; it belongs inside sampling_params" if name in SamplingParams.model_fields else ""
        raise RequestError(f"is not a known field{hint or suggest(name, model.model_fields)}", name)
    return body


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _LoopThread:
    """An event loop of the engine's own, so that it matters not whether the caller's thread runs one."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock = threading.RLock()  # A finalizer may run in the midst of `submit`.
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="structgen-loop", daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T] | None:
        with self._lock:
            if not self._stopped:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        return None

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if threading.current_thread().name == CORE_THREAD:
            work.close()
            raise RuntimeError("an Engine cannot be called on the engine's own thread, where it would wait for itself")
        future = self.submit(work)
        if future is not None:
            try:
                return future.result()
            except concurrent.futures.CancelledError:
                if not self._stopped:
                    raise
            finally:
                future.cancel()  # After Ctrl-C, this aborts the request.
        raise UnavailableError("the engine is closed")

    def stop(self, last_work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        with self._lock:
            self._stopped = True
            asyncio.run_coroutine_threadsafe(self._wind_up(last_work), self._loop)
        # The garbage collector may call this on one of the engine's threads, which must not wait for itself.
        if not threading.current_thread().name.startswith("structgen-"):
            self._thread.join()

    async def _wind_up(self, last_work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            await last_work()
        finally:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            self._loop.stop()

    def _serve(self) -> None:
        self._loop.run_forever()
        self._loop.close()


class _BlockingEvents(Iterator[dict[str, Any]]):
    """A request's events. It keeps its engine alive."""

    def __init__(self, engine: Engine, loop: _LoopThread, reader: ReplyReader) -> None:
        self._engine = engine
        self._loop = loop
        self._reader = reader
        self._finalizer = weakref.finalize(self, lambda: loop.submit(reader.aclose()))

    def __next__(self) -> dict[str, Any]:
        event = self._loop.run(self._next()) if self._finalizer.alive else None
        if event is None:
            self._finalizer.detach()
            raise StopIteration
        return plain(event)

    def close(self) -> None:
        """Abort the request."""
        self._finalizer()

    async def _next(self) -> dict[str, Any] | None:
        return await anext(self._reader, None)
