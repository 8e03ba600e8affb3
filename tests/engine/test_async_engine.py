"""A request that ends at an awkward moment leaves the engine as it was."""

import asyncio
import threading

import pytest

from structgen.engine.async_engine import AsyncEngine
from structgen.engine.config import EngineConfig
from structgen.engine.errors import EngineError, RequestError
from structgen.engine.inflight.detokenizer import Detokenizer
from structgen.engine.ipc.client import CoreClient
from structgen.engine.ipc.messages import Abort, Submit
from structgen_grammars import MaskFiller

BODY = {"text": "a", "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}


@pytest.fixture(scope="module")
def run(tiny_model_dir):
    """Runs `function(engine)` on the engine's loop."""
    config = EngineConfig(tiny_model_dir, max_pending_images=1, max_total_tokens=2048, compile_workers=1)
    engine = AsyncEngine(config, own_process=False)
    with asyncio.Runner() as runner:
        runner.run(engine.start())
        yield lambda function: runner.run(asyncio.wait_for(function(engine), 60))
        runner.run(engine.close())


def test_an_abort_before_preparation_gives_back_the_room_for_images(run):
    async def abort_then_ask(engine):
        body = {**BODY, "rid": "a", "image_data": "x"}
        await asyncio.gather(engine.generate(body), engine.abort({"rid": "a"}), return_exceptions=True)
        await engine.generate(body)

    with pytest.raises(RequestError, match="does not take images"):
        run(abort_then_ask)


def test_a_broken_decoder_fails_its_own_request_alone(run, monkeypatch):
    with monkeypatch.context() as broken:
        for method in ("push", "flush"):
            broken.setattr(Detokenizer, method, lambda *_, **__: 1 / 0)
        with pytest.raises(EngineError, match="could not be decoded"):
            run(lambda engine: engine.generate(BODY))
    assert len(run(lambda engine: engine.generate(BODY))["output_ids"]) == 3


def test_opening_forced_text_does_not_wait_for_the_first_mask(run, monkeypatch):
    async def first_event(engine):
        stream = await engine.generate({"text": "a", "stream": True, "sampling_params": {"regex": "Pick one: [ab]"}})
        try:
            return (await anext(stream))["text"]
        finally:
            released.set()
            await stream.aclose()

    released, fill = threading.Event(), MaskFiller.fill
    monkeypatch.setattr(MaskFiller, "fill", lambda *arguments: released.wait(120) and fill(*arguments))
    assert run(first_event) == "Pick one:"


def test_small_requests_pass_two_batches_that_fill_the_queue_and_keep_their_seeded_results(run, monkeypatch):
    def noted(client, command):
        sent.append(command)
        send(client, command)

    async def ask_beside_batches(engine):
        small = {"text": "b", "sampling_params": {"max_new_tokens": 4, "sampling_seed": 3, "n": 2}}
        alone = await engine.generate(small)
        long = {"max_new_tokens": 2000, "ignore_eos": True, "n": 4096}
        batch = {"text": ["a", "c"], "sampling_params": long, "stream": True}
        readers = [await engine.generate(batch) for _ in range(2)]
        filler = await engine.generate({"text": "a", "sampling_params": {**long, "n": 32}, "stream": True})
        await anext(readers[0])
        beside = await engine.generate(small)
        for reader in (*readers, filler):
            await reader.aclose()
        assert not any(engine._ready().registry.held().values())
        return [[reply["output_ids"] for reply in replies] for replies in (alone, beside)]

    sent, send = [], CoreClient.send
    monkeypatch.setattr(CoreClient, "send", noted)
    alone, beside = run(ask_beside_batches)
    assert alone == beside
    assert sum(len(command.specs) for command in sent if isinstance(command, Submit)) < 600
    assert sum(isinstance(command, Abort) for command in sent) == 3


def test_a_batch_of_several_blocks_is_answered_whole_and_in_order(run):
    body = {"input_ids": [[5] * (1 + number % 3) for number in range(300)], "sampling_params": {"max_new_tokens": 0}}
    replies = run(lambda engine: engine.generate(body))
    assert [reply["meta_info"]["prompt_tokens"] for reply in replies] == [1, 2, 3] * 100
    assert {reply["meta_info"]["finish_reason"]["type"] for reply in replies} == {"length"}
