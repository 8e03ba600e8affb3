"""The Qwen and Gemma families' images, through the HTTP routes."""

import base64
import io

import pytest

from tests.models.tiny_vision import noise, vision_model
from tests.server.live import live_server

PAGE = noise(32, 48)
GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def encoded(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def user(*parts):
    def part_of(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(part)}"}}

    return [{"role": "user", "content": list(map(part_of, parts))}]


@pytest.fixture(scope="module", params=["qwen3_5", "gemma3"])
def served(request):
    model = vision_model(request.param)
    with live_server(model.folder, dtype="float32", max_image_tokens=100) as server:
        yield model, server


def test_a_chat_with_an_image_gets_transformers_logprobs(served):
    (model, server), parts = served, ("Look.\n", PAGE, "What is it?")
    turns, ids = user(*parts), model.prompt(*parts)[0]
    body = {"model": model.folder, "messages": turns, "temperature": 0, "max_tokens": 1}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["usage"]["prompt_tokens"] == len(ids)
    best = model.logits(parts, ids)[-1].log_softmax(-1).max().item()
    found = server.generate(messages=turns, sampling_params=GREEDY, return_logprob=True)
    assert found["meta_info"]["output_token_logprobs"][0][0] == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_a_placeholder_in_a_message_stays_text(served, role):
    model, server = served

    def length(text):
        turns = [{"role": own, "content": text if own == role else "Hi"} for own in ("system", "user", "assistant")]
        reply = server.generate(messages=turns + user(PAGE, "More?"), sampling_params=GREEDY)
        return reply["meta_info"]["prompt_tokens"]

    spelled = model.encoder.placeholder
    assert length(spelled) == length("x" * len(spelled))


def test_images_that_outgrow_the_context_are_named(served):
    _, server = served
    scans = [encoded(noise(200, 200))] * 30
    error = server.refusal(text="Read.", image_data=[*scans, "never read"])
    assert error["param"] in ("image_data[5]", "image_data[28]")
    assert "over the context length of 512. Send fewer or smaller ones" in error["message"]
    assert "; its images take " in server.refusal(text="x" * 500, image_data=scans[0])["message"]
