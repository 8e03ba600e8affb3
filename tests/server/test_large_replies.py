"""Replies too large to be written at once, and streams whose events would repeat too much."""

import asyncio
import json
import pickle
from array import array
from unittest.mock import AsyncMock, Mock

import pytest

from structgen.engine.config import EngineConfig
from structgen.engine.core.outbox import split_update
from structgen.engine.errors import RequestError, UnavailableError
from structgen.engine.inflight import reader
from structgen.engine.inflight.fields import field_reports
from structgen.engine.inflight.logprob_room import LogprobRoom
from structgen.engine.inflight.logprobs import logprob_lists
from structgen.engine.inflight.registry import Registry
from structgen.engine.ipc.messages import DRAWN, FORCED, Finish, LogprobOptions, Update
from structgen.engine.ipc.packed_logprobs import LOWEST, certain, unscored
from structgen.engine.verdict import judge
from structgen.engine.verdict.finding import Finding
from structgen.engine.wire.lazy import LazyList
from structgen.server import responses
from structgen.server.bodies.memory import BodyMemory
from structgen.server.exchange import Exchange
from structgen.server.json_pieces import json_bytes, json_pieces
from structgen.server.openai import envelope
from tests.server.live import events_of


def test_pieces_are_small_and_join_to_the_whole():
    rows = [{"text": "é" * size, "ids": list(range(size)), "none": {}} for size in (0, 3, 100_000)]
    lazy = LazyList(range(20_000), lambda number: [number, None], 3)
    pieces = list(json_pieces({"rows": rows, "lazy": lazy, "vector": array("f", [0.5] * 50_000), "huge": 2**70}))
    expected = {"rows": rows, "lazy": list(lazy), "vector": [0.5] * 50_000, "huge": 2**70}
    assert json.loads(b"".join(pieces)) == expected
    assert max(map(len, pieces)) < 210_000


def test_a_lazy_list_needs_no_second_encoder(monkeypatch):
    monkeypatch.setattr("structgen.server.json_pieces.json", None)
    assert json_bytes({"lazy": LazyList([1, 2], str, 1)}) == b'{"lazy":["1","2"]}'


def test_logprobs_survive_the_way_from_a_replica():
    options = LogprobOptions(top=3, token_ids=(7, 1))
    lists = logprob_lists("input", [unscored(9), certain(1, options)], options, lambda token: f"<{token}>")
    assert {name: list(lazy) for name, lazy in pickle.loads(pickle.dumps(lists)).items()} == {
        "input_token_logprobs": [[None, 9, "<9>"], [0.0, 1, "<1>"]],
        "input_top_logprobs": [None, [[0.0, 1, "<1>"], [LOWEST, 0, "<0>"], [LOWEST, 2, "<2>"]]],
        "input_token_ids_logprobs": [None, [[LOWEST, 7, "<7>"], [0.0, 1, "<1>"]]],
    }


@pytest.mark.parametrize(("whole_bytes", "header"), [(1 << 20, "Content-Length"), (1000, "Transfer-Encoding")])
def test_a_large_reply_and_a_large_event_hold_the_same(served, monkeypatch, whole_bytes, header):
    monkeypatch.setattr(responses, "_WHOLE_BYTES", whole_bytes)
    body = {"input_ids": [5] * 12, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 1000}
    body["sampling_params"] = {"max_new_tokens": 1, "temperature": 0}
    response, [event] = served.http.post("/generate", json=body), served.generate(**body, stream=True)
    assert header in response.headers
    for reply in (response.json(), event):
        first, *rest = reply["meta_info"]["input_top_logprobs"]
        assert (first, [len({token for _, token, _ in top}) for top in rest]) == (None, [1000] * 11)


def test_cumulative_events_are_spaced_out_and_deltas_are_not(served, monkeypatch):
    monkeypatch.setattr(reader, "FREE_VALUES", 20)
    monkeypatch.setattr(reader, "REPEATS", 4)
    body = {"text": "a", "stream": True, "sampling_params": {"max_new_tokens": 40, "ignore_eos": True}}
    counts = [len(event["output_ids"]) for event in served.generate(**body)]
    assert (counts[:8], counts[-1]) == (list(range(1, 9)), 40)
    assert sum(counts) <= 20 + 4 * 40
    assert [len(event["output_ids"]) for event in served.generate(**body, incremental_streaming_output=True)] == [
        1
    ] * 40


def test_a_reply_that_makes_the_validator_give_up_is_valid_unless_cut_off(served):
    schema = {"const": "a" * 40 + "c", "pattern": "^(?:(a|aa)+(?=b)b|a+c)$"}
    replies = served.generate(text=["a", "a"], json_schema=schema, sampling_params=[{}, {"max_new_tokens": 2}])
    assert [reply["meta_info"]["valid"] for reply in replies] == [True, False]


@pytest.mark.parametrize(("schema", "valid"), [({"type": "integer"}, True), ({"const": "12.5"}, False)])
def test_a_stop_token_leaves_the_masks_word_standing(served, says, monkeypatch, schema, valid):
    monkeypatch.setattr(judge, "examine", lambda question: Finding(None))
    body = says("12", ".", json_schema=schema, stop_token_ids=[30], logit_bias={30: 100})
    meta = served.generate(**body)["meta_info"]
    assert (meta["finish_reason"]["matched"], meta["valid"]) == (30, valid)


def test_scored_prompt_positions_count_though_they_have_no_alternatives(served):
    body = {"input_ids": [5] * 1000, "return_logprob": True, "logprob_start_len": 0, "sampling_params": {"n": 4096}}
    assert "--max-logprob-alternatives" in served.refusal(**body)["message"]


def test_a_long_forced_run_is_split_into_updates_that_add_up():
    ids, finish = list(range(2500)), Finish("grammar")
    parts = split_update(
        Update("0", ids, bytes([DRAWN] * 1100 + [FORCED] * 1400), confidence=ids, prompt_logprobs=[b""], finish=finish)
    )
    assert [(len(part.token_ids), part.origins.count(FORCED)) for part in parts] == [(1024, 0), (1024, 948), (452, 452)]
    assert [token for part in parts for token in part.confidence] == ids
    assert [(part.prompt_logprobs, part.finish) for part in parts] == [([b""], None), (None, None), (None, finish)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_is_the_same_when_it_is_made_off_the_loop(served, monkeypatch, stream):
    def choices():
        body = {"prompt": "a b", "echo": True, "logprobs": 0, "max_tokens": 2, "temperature": 0, "stream": stream}
        response = served.http.post("/v1/completions", json=body)
        chunks = events_of(response) if stream else [response.json()]
        return [(one["text"], one["logprobs"]["text_offset"]) for chunk in chunks for one in chunk["choices"]]

    on_loop = choices()
    monkeypatch.setattr(envelope, "_LONG_TOKENS", 0)
    assert choices() == on_loop


def test_the_request_with_most_logprobs_makes_room():
    room, (large, small, unread) = LogprobRoom(100), (Mock(unfinished=count) for count in (1, 1, 0))
    room.admit(large, 80)
    with pytest.raises(UnavailableError, match="--max-pending-logprobs 100"):
        room.admit(small, 30)
    assert [room.add(small, 15), room.add(small, 15)] == [None, large]
    room.release(large)
    assert room.add(unread, 70) is None
    assert room.add(small, 1) is small


def test_a_streams_logprobs_count_until_it_is_read():
    async def run():
        registry = Registry(EngineConfig(model_path="none"), Mock(), 1, Mock())
        inflight = registry.enter(None, 1, 1, is_batch=False)
        inflight.stream_intervals = [1]
        prompt = Mock(lowered=None, prediction=None, prompt_ids=[1], num_prompt_alternatives=8)
        registry.submit(inflight, [prompt], Mock())
        registry.abort(inflight)
        unread = registry.held()["held_logprobs"]
        registry.hang_up(inflight)
        return unread, registry.held()["held_logprobs"]

    assert asyncio.run(run()) == (8, 0)


def test_a_large_reply_counts_until_it_is_written():
    reply = {"meta_info": {"id": "a", "output_top_logprobs": LazyList(range(1000), str, 8000)}}

    async def run():
        memory = BodyMemory(12_000_000)
        first, second = (Exchange(AsyncMock(**{"generate.return_value": reply}), None, memory) for _ in range(2))
        assert await first.generate({}) is reply
        with pytest.raises(UnavailableError, match="--max-body-memory"):
            await second.generate({})
        await first.close()
        assert await second.generate({}) is reply

    asyncio.run(run())


def test_pointers_cannot_grow_as_the_square_of_the_text():
    with pytest.raises(RequestError, match="return_fields"):
        field_reports(json.dumps({"k" * 5000: [0] * 2000}), [])
