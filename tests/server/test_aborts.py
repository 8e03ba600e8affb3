"""Requests that end early free what they held, and disturb no other."""

from concurrent.futures import Future, ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from structgen.engine.compile.pool import CompilePool, PoolFullError
from tests.server.live import wait_until
from tests.server.scripted import slow

HUNG_UP, STOPPED = 'num_requests_total{outcome="disconnect"}', 'num_requests_total{outcome="stop"}'


@pytest.fixture
def meanwhile(served):
    """Sends a request from another thread, and waits for it to be decoding."""
    with ThreadPoolExecutor() as pool:

        def start(body):
            running = served.state()["running"]
            reply = pool.submit(served.generate, **body)
            steps = wait_until(lambda: (state := served.state())["running"] > running and state)["steps"]
            wait_until(lambda: served.state()["steps"] > steps + 1)
            return reply

        yield start
        served.http.post("/abort_request", json={"abort_all": True})


@pytest.mark.parametrize("stream", [False, True])
def test_hang_up_while_decoding(served, stream):
    before = served.metric(HUNG_UP), served.metric(STOPPED), served.state()["steps"]
    with served.open_request(slow(stream=stream)):
        wait_until(lambda: served.state()["running"])
    served.wait_idle()
    assert (served.metric(HUNG_UP), served.metric(STOPPED)) == (before[0] + 1, before[1])
    assert served.state()["steps"] < before[2] + 500


def test_hang_up_while_queued(served):
    with served.open_request(slow(text=["a"] * 16)):
        wait_until(lambda: served.state()["running"] == 16)
        with served.open_request(slow()):
            wait_until(lambda: served.state()["waiting"] == 1)
        wait_until(lambda: served.state()["waiting"] == 0)
        assert served.state()["in_flight"] == 16


@pytest.fixture
def compiles(monkeypatch):
    """The futures of compiles that end only when the test says so."""
    futures = []
    monkeypatch.setattr(CompilePool, "lower", lambda *_: futures.append(Future()) or futures[-1])
    return futures


def test_hang_up_while_compiling_stops_the_compile(served, compiles):
    with served.open_request({"text": "a", "json_schema": {}}):
        wait_until(lambda: compiles)
    wait_until(compiles[0].cancelled)


def test_abort_while_compiling(served, compiles):
    with ThreadPoolExecutor() as pool:
        events = pool.submit(served.generate, text="a", json_schema={}, rid="early", stream=True)
        wait_until(lambda: compiles)
        served.http.post("/abort_request", json={"rid": "early"})
        assert [(event["text"], event["meta_info"]["finish_reason"]["type"]) for event in events.result()] == [
            ("", "abort")
        ]
    wait_until(compiles[0].cancelled)


def test_broken_compile_is_a_500_and_a_full_pool_a_503(served, compiles, monkeypatch):
    with ThreadPoolExecutor() as pool:
        error = pool.submit(served.refusal, 500, text="a", json_schema={})
        wait_until(lambda: compiles)[0].set_exception(RuntimeError("the workers keep dying"))
        assert "the workers keep dying" in error.result()["message"]
    monkeypatch.setattr(CompilePool, "lower", Mock(side_effect=PoolFullError))
    assert "--max-pending-compiles" in served.refusal(503, text="a", json_schema={})["message"]


def test_abort_returns_the_partial_text_and_frees_the_id(served, meanwhile, tokenizer):
    reply = meanwhile(slow(rid="job"))
    assert "still in flight" in served.refusal(text="a", rid="job")["message"]
    assert "requests are active" in served.refusal(path="/flush_cache?timeout=0.1")["message"]
    for other in ("", "jo", "job_0", "unknown"):
        assert served.http.post("/abort_request", json={"rid": other}).status_code == 200
    assert served.state()["in_flight"] == 1
    served.http.post("/abort_request", json={"rid": "job"})
    assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert reply.result()["text"] == tokenizer.decode(reply.result()["output_ids"], skip_special_tokens=True) != ""
    assert served.generate(text="a", rid="job", sampling_params={"max_new_tokens": 1})["meta_info"]["id"] == "job"


def test_abort_of_one_child_and_then_of_its_parent(served, meanwhile):
    replies = meanwhile(slow(text=["a", "b", "c"], rid="batch"))
    served.http.post("/abort_request", json={"rid": "batch_1"})
    assert served.state()["in_flight"] == 2
    served.http.post("/abort_request", json={"rid": "batch"})
    assert [reply["meta_info"]["finish_reason"]["type"] for reply in replies.result()] == ["abort"] * 3


@pytest.mark.parametrize("fault", ["fail_at", "nan_at"])
def test_a_fault_fails_its_request_alone(served, meanwhile, says, fault):
    bystander = meanwhile(slow())
    error = served.http.post("/generate", json=says("a b c", **{fault: 1})).json()["error"]
    assert error["code"] in (400, 500)
    assert ("the script failed" if fault == "fail_at" else "NaN") in error["message"]
    assert served.http.get("/health_generate").status_code == 200
    assert not bystander.done()
