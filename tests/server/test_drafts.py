"""Drafts as a client meets them."""

import pytest

from structgen.engine.core import stepper
from structgen.engine.core.drafts import step_cost
from structgen.engine.core.drafts.step_cost import StepCost

TEXT = "Bring seven lanterns, some rope and the old map to the harbour before dawn"


@pytest.fixture(autouse=True)
def guessing_pays(served, monkeypatch):
    monkeypatch.setattr(StepCost, "_fit", lambda cost: vars(cost).update(fixed_s=60.0, token_s=0.2))
    monkeypatch.setattr(stepper, "_COMMIT_S", 60.0)
    monkeypatch.setattr(step_cost, "_FIT_EVERY", 1)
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
