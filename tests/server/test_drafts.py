"""Drafts as a client meets them."""

import pytest

TEXT = "Bring seven lanterns, some rope and the old map to the harbour before dawn"


@pytest.fixture(autouse=True)
def _first_step(served, guessing_pays):
    """It has no costs to go by."""
    served.generate(text="a", sampling_params={"max_new_tokens": 1})


def test_a_prediction_saves_steps_and_is_counted(served, says):
    counted = served.metric("drafted_tokens_total")
    unaided, aided = (served.generate(**says(TEXT), **extra) for extra in ({}, {"prediction": TEXT}))
    assert aided["output_ids"] == unaided["output_ids"] and aided["text"] == TEXT
    num_unaided, num_aided = (reply["meta_info"]["drafted_tokens"] for reply in (unaided, aided))
    assert num_unaided <= 2 and len(aided["output_ids"]) - 4 <= num_aided < len(aided["output_ids"])
    assert served.metric("drafted_tokens_total") - counted == num_unaided + num_aided


def test_a_stop_string_inside_a_draft_ends_the_output_there(served, says):
    reply = served.generate(**says(TEXT, stop="rope"), prediction=TEXT)
    assert reply["text"] == TEXT.partition("rope")[0]
    assert 0 < reply["meta_info"]["drafted_tokens"] <= reply["meta_info"]["completion_tokens"] < 9


@pytest.mark.parametrize("content", [TEXT, [{"type": "text", "text": part} for part in (TEXT[:9], TEXT[9:])]])
def test_openais_prediction(served, says, content):
    script, counted = says(TEXT), served.metric("drafted_tokens_total")
    body = {"messages": [{"role": "user", "content": "Go"}], "prediction": {"type": "content", "content": content}}
    body |= {"custom_logit_processor": "script", **script["sampling_params"]}
    reply = served.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == TEXT
    assert served.metric("drafted_tokens_total") - counted > 10


def test_a_prediction_that_is_no_text_is_refused(served):
    assert served.refusal(text="a", prediction=7)["param"].startswith("prediction")
    body = {"messages": [{"role": "user", "content": "Go"}], "prediction": {"type": "audio", "content": "x"}}
    assert served.refusal(path="/v1/chat/completions", **body)["param"] == "prediction.type"
