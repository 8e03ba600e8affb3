"""A server with a key, tight limits and settings other than the defaults."""

import logging
import socket

import httpx
import pytest

from tests.server.live import live_server, wait_until
from tests.server.scripted import slow

KEY = "s3cret-key"


@pytest.fixture(scope="module")
def _tight_server(tiny_model_dir):
    limits = {
        "max_body_bytes": 4000,
        "max_json_depth": 6,
        "max_batch_size": 3,
        "max_prompt_chars": 3000,
        "client_timeout": 0.4,
    }
    queue = {"max_running_requests": 2, "max_queued_requests": 2, "context_length": 600, "max_constrained_tokens": 5}
    settings = {
        "served_model_name": "tiny",
        "metrics_prefix": "sglang",
        "allow_auto_truncate": True,
        "incremental_streaming_output": True,
        "stream_interval": 3,
        "constrained_json_disable_any_whitespace": True,
        "preferred_sampling_params": {"temperature": 0, "ignore_eos": True},
        "chat_template": "{% for m in messages %}{{ m.content or raise_exception('empty') }}{% endfor %}",
    }
    with live_server(tiny_model_dir, api_key=KEY, **limits, **queue, **settings) as server:
        yield server


@pytest.fixture
def tight(_tight_server):
    yield _tight_server
    _tight_server.wait_idle()


def test_key_guards_every_route_but_the_probes_and_the_pages(tight):
    paths = {*tight.http.get("/openapi.json").json()["paths"], "/", "/docs", "/openapi.json", "/health/x", "/nowhere"}
    with httpx.Client(base_url=tight.url, trust_env=False) as stranger:
        unguarded = {path for path in paths if stranger.get(path).status_code != 401}
        assert unguarded == {"/", "/docs", "/openapi.json", "/health", "/health_generate", "/ready", "/metrics"}
        for header in (KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Bearer", b"Bearer \xff"):
            response = stranger.post("/generate", json={"text": "a"}, headers={"Authorization": header})
            assert response.json()["error"]["type"] == "authentication_error"
        assert stranger.get("/model_info", headers={"Authorization": f"bearer {KEY}"}).status_code == 200


def test_log_has_one_line_a_request_with_no_prompt_and_no_key(tight, caplog):
    caplog.set_level(logging.INFO, "structgen")
    tight.generate(text="confidential", rid="a\nb", sampling_params={"max_new_tokens": 2})
    tight.refusal(text="confidential", sampling_params={"top_p": "confidential"})
    tight.http.get(f"/{KEY}%0Aforged?key={KEY}")
    wait_until(lambda: "forged" in caplog.text)
    lines = [record.getMessage() for record in caplog.records if "/server_info" not in record.getMessage()]
    assert [line.split()[:3] for line in lines] == [
        ["POST", "/generate", "200"],
        ["POST", "/generate", "400"],
        ["GET", "/***%0Aforged", "404"],
    ]
    assert 'id="a\\nb"' in lines[0]
    assert "completion_tokens=2" in lines[0]
    assert "confidential" not in caplog.text
    assert KEY not in caplog.text + tight.http.get("/server_info").text + tight.http.get("/metrics").text


def test_body_size_whether_declared_or_not(tight):
    assert "--max-body-bytes (4000)" in tight.refusal(413, text="a" * 8_000_000)["message"]
    assert tight.http.post("/generate", content=iter([b" " * 3000] * 2)).status_code == 413


def test_nesting_prompt_and_batch_size(tight):
    assert tight.generate(text="a", custom_labels=[[[[[1]]]]], priority=[[]], sampling_params={"max_new_tokens": 1})
    assert "--max-json-depth (6)" in tight.refusal(text="a", custom_labels=[[[[[[1]]]]]])["message"]
    assert "--max-prompt-chars allows 3000" in tight.refusal(text="a" * 3001)["message"]
    assert "--max-prompt-chars allows 3000" in tight.refusal(path="/tokenize", prompt="a" * 3001)["message"]
    assert "--max-batch-size allows 3" in tight.refusal(text=["a", "b"], sampling_params={"n": 2})["message"]


def test_full_queue(tight):
    with tight.open_request(slow(text=["a"] * 3)), tight.open_request(slow()):
        wait_until(lambda: tight.state()["in_flight"] == 4)
        response = tight.http.post("/generate", json={"text": "a"})
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert "--max-queued-requests" in response.text
        assert tight.http.get("/health_generate").status_code == 200


def test_body_that_stalls(tight):
    with tight.open_request({}, length=100) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 408")


def test_headers_that_stall_or_never_end(tight):
    address = (tight.http.base_url.host, tight.http.base_url.port)
    with socket.create_connection(address, timeout=30) as silent, socket.create_connection(address, 30) as endless:
        with pytest.raises(ConnectionError):
            endless.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * (32 << 20))
        assert silent.recv(1) == b""


def test_reader_that_stalls_is_dropped(tight):
    logprobs = {"return_logprob": True, "top_logprobs_num": 1000, "return_text_in_logprobs": True}
    with tight.open_request(slow(text=["a"] * 3, stream=True, **logprobs)):
        wait_until(
            lambda: 'sglang:http_requests_total{route="/generate",status="499"}' in tight.http.get("/metrics").text
        )
        wait_until(lambda: tight.state()["in_flight"] == 0)


def test_incremental_stream_adds_up(tight):
    body = {"text": "a b", "sampling_params": {"max_new_tokens": 8}, "return_logprob": True, "logprob_start_len": 0}
    whole, events = tight.generate(**body), tight.generate(**body, stream=True)
    assert [len(event["output_ids"]) for event in events] == [1, 3, 3, 1]
    assert "".join(event["text"] for event in events) == whole["text"]
    for name in ("input_token_logprobs", "output_token_logprobs"):
        assert [t[1] for event in events for t in event["meta_info"][name]] == [t[1] for t in whole["meta_info"][name]]


def test_a_request_overrides_preferred_parameters(tight):
    def text(**params):
        return tight.generate(text="a", sampling_params={"max_new_tokens": 5, **params})["text"]

    assert text() == text(temperature=None) != text(temperature=1, sampling_seed=0)


def test_auto_truncation_is_reported(tight):
    meta = tight.generate(input_ids=[9] * 700, sampling_params={"max_new_tokens": 50})["meta_info"]
    assert (meta["prompt_tokens"], meta["dropped_prompt_tokens"], meta["completion_tokens"]) == (599, 101, 1)


def test_constraint_settings(tight):
    reason = tight.generate(text="a", sampling_params={"regex": "[0-9]{50}"})["meta_info"]["finish_reason"]
    assert reason == {"type": "length", "length": 5}
    error = tight.refusal(text="a", json_schema={}, sampling_params={"whitespace": "flexible"})
    assert error["param"] == "sampling_params.whitespace"


def test_own_chat_template(tight):
    assert tight.http.post("/tokenize", json={"messages": [{"role": "user", "content": "a"}]}).json()["count"] == 1
    assert "refused the conversation: empty" in tight.refusal(messages=[{"role": "user", "content": ""}])["message"]
