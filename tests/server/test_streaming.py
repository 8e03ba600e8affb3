"""Stops and streams: nothing is sent that is later trimmed, and nothing is lost."""

import itertools

import pytest

from tests.server.live import events_of


@pytest.fixture
def both(served):
    """The reply to a body, once its stream is seen to grow into the same."""

    def generate(body):
        whole, events = served.generate(**body), served.generate(**body, stream=True)
        assert all(later["text"].startswith(sooner["text"]) for sooner, later in itertools.pairwise(events))
        assert [event["meta_info"]["finish_reason"] for event in events[:-1]] == [None] * (len(events) - 1)
        assert (events[-1]["text"], events[-1]["output_ids"]) == (whole["text"], whole["output_ids"])
        assert events[-1]["meta_info"]["finish_reason"] == whole["meta_info"]["finish_reason"]
        return whole["text"], whole["meta_info"]

    return generate


@pytest.mark.parametrize(
    ("pieces", "params", "text", "matched"),
    [
        (["ok<", "EN", "D>more"], {"stop": "<END>"}, "ok", "<END>"),
        (["ok<", "EN", "D>more"], {"stop_regex": "<E.D>"}, "ok", "<E.D>"),
        (["ok<", "EN", "D>more"], {"stop": "<END>", "no_stop_trim": True}, "ok<END>", "<END>"),
        (["abcd"], {"stop": ["cd", "b"]}, "a", "b"),
        (["x"] * 60 + ["y"], {"stop_regex": "(x+x+)+y"}, "", "(x+x+)+y"),
        (["a", "b", 30, "c"], {"stop_token_ids": [30]}, "ab", 30),
        (["a", "b", 30, "c"], {"stop_token_ids": [30], "no_stop_trim": True}, "ab.", 30),
        (["a", "b", 30, "c"], {"stop_token_ids": [30], "stop": "b."}, "a", "b."),
        (["a", "b", 30, "c"], {"stop_token_ids": [30], "stop": "b.!"}, "ab", 30),
        (["a", 1, "b"], {"no_stop_trim": True}, "ab", 2),
        (["a", 1, "b"], {"skip_special_tokens": False}, "a<|im_start|>b", 2),
        (["a"], {"no_stop_trim": True, "skip_special_tokens": False}, "a<|im_end|>", 2),
        (["a\u2028b\x85c\n\ndata: d"], {}, "a\u2028b\x85c\n\ndata: d", 2),
    ],
)
def test_ending(both, says, pieces, params, text, matched):
    written, meta = both(says(*pieces, **params))
    assert (written, meta["finish_reason"]["type"], meta["finish_reason"]["matched"]) == (text, "stop", matched)


def test_pattern_reports_what_it_matched(both, says):
    assert both(says("a 42!", stop_regex=r"\d+!"))[1]["finish_reason"]["matched_text"] == "42!"


def test_held_text_is_delivered_at_the_limit(both, says):
    text, meta = both(says("ok", "<", "EN", "D", stop="<END>", max_new_tokens=3))
    assert (text, meta["finish_reason"]["type"]) == ("ok<EN", "length")


def test_stop_inside_forced_json_cuts_the_tokens_and_shows_it(served, tokenizer):
    schema = {"const": {"note": "first STOP and then a good deal more"}}
    reply = served.generate(text="a", json_schema=schema, sampling_params={"stop": "STOP"}, return_logprob=True)
    meta = reply["meta_info"]
    assert (reply["text"], meta["valid"]) == ('{"note": "first ', False)
    assert tokenizer.decode(reply["output_ids"]).endswith("STOP")
    assert meta["forced_tokens"] <= meta["completion_tokens"] == len(meta["output_token_logprobs"])


def test_characters_that_arrive_a_byte_at_a_time(both, says, tokenizer):
    spelling = "".join(word for word, _ in tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("好 é🦊"))
    ids = tokenizer.convert_tokens_to_ids(list(spelling))
    text, meta = both(says(*ids))
    assert (text, meta["completion_tokens"]) == ("好 é🦊", len("好 é🦊".encode()) + 1)


@pytest.mark.parametrize(("interval", "counts"), [(None, list(range(1, 11))), (4, [1, 5, 9, 10])])
def test_stream_interval(served, interval, counts):
    params = {"max_new_tokens": 10, "ignore_eos": True, "stream_interval": interval}
    events = served.generate(text="a", sampling_params=params, stream=True, return_logprob=True)
    assert [event["meta_info"]["completion_tokens"] for event in events] == counts
    assert [len(event["meta_info"]["output_token_logprobs"]) for event in events] == counts
    assert ["e2e_latency" in event["meta_info"] for event in events] == [count == 10 for count in counts]


def test_batch_events_have_an_index(served):
    body = {"text": ["a", "b"], "sampling_params": {"max_new_tokens": 4, "n": 2, "sampling_seed": 1}}
    last = {event["index"]: event["text"] for event in served.generate(**body, stream=True)}
    assert [last[index] for index in range(4)] == [reply["text"] for reply in served.generate(**body)]


def test_failure_after_the_first_chunk_is_an_error_event(served, says):
    response = served.http.post("/generate", json=says("a b c d e", fail_at=3, delay=0.02) | {"stream": True})
    first, *_, last = events_of(response)
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert first["text"] == "a"
    assert last["error"]["code"] == 500
    assert "the script failed" in last["error"]["message"]


def test_stop_patterns_past_their_budget_fail_only_their_request(served, says):
    text = "".join(map(chr, range(33, 127))) * 8
    error = served.refusal(**says(text, stop_regex=r".{700}\x00", max_new_tokens=800))
    assert error["param"] == "sampling_params.stop_regex"
    assert served.generate(**says("ok"))["text"] == "ok"
