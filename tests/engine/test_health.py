"""An engine that has lost a part ends, and tells every caller so."""

import asyncio
from unittest.mock import Mock

import pytest

from structgen.engine.async_engine import AsyncEngine
from structgen.engine.compile.pool import CompilePool
from structgen.engine.config import EngineConfig
from structgen.engine.core.masks import builder
from structgen.engine.errors import UnavailableError
from structgen.engine.inflight.registry import Registry

LONG = {"text": "a", "sampling_params": {"max_new_tokens": 2000, "ignore_eos": True, "regex": "[a-z]{9999}"}}


class PanicError(BaseException):
    pass


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize(
    ("owner", "method", "error", "cause"),
    [
        (CompilePool, "_start_tasks", PanicError, "the compile pool failed"),
        (Registry, "_apply", asyncio.CancelledError, "the task that reads its updates ended"),
        (builder, "note_time", SystemExit, "mask thread"),
    ],
)
def test_the_engine_ends_with_a_part(tiny_model_dir, monkeypatch, owner, method, error, cause):
    async def lose_the_part():
        engine = AsyncEngine(EngineConfig(tiny_model_dir, max_total_tokens=2048, compile_workers=1), own_process=False)
        await engine.start()
        try:
            await engine.health()
            monkeypatch.setattr(owner, method, Mock(side_effect=error))
            with pytest.raises(UnavailableError):
                await engine.generate(LONG)
            assert cause in await engine.wait_ended()
            with pytest.raises(UnavailableError, match=cause):
                await engine.health()
        finally:
            await engine.close()

    asyncio.run(asyncio.wait_for(lose_the_part(), 60))
