import asyncio
from types import SimpleNamespace

import pytest

from structgen.engine.compile.service import GrammarService
from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError
from structgen.engine.metrics import EngineMetrics
from structgen.engine.wire.sampling_params import SamplingParams
from structgen_grammars import Constraint, GrammarCompiler, Vocabulary


def prompts(*patterns):
    shared = {"params": SamplingParams(), "constraint_param": "regex", "source": None}
    items = (SimpleNamespace(constraint=Constraint("regex", pattern), **shared) for pattern in patterns)
    return [SimpleNamespace(item=item, thought=None, source=None, lowered=None) for item in items]


def test_a_batch_of_many_grammars_takes_one_place_and_bounded_memory():
    config = EngineConfig(compile_workers=1, max_pending_compiles=2, max_batch_grammar_bytes=20_000)
    service = GrammarService(config, GrammarCompiler(Vocabulary.of_bytes(), backend="llguidance"), EngineMetrics())
    many, small = prompts(*(f"a{index}" for index in range(2000))), prompts("b")

    async def side_by_side():
        batch = asyncio.ensure_future(service.attach(many))
        await asyncio.sleep(0)
        await service.attach(small)
        assert not batch.done()
        with pytest.raises(RequestError, match="--max-batch-grammar-bytes"):
            await batch

    try:
        asyncio.run(side_by_side())
    finally:
        service.close()
    assert small[0].lowered and 2 < sum(prepared.lowered is not None for prepared in many) < 20
