"""Adapters, images and embeddings, through the HTTP routes."""

import base64
import io

import PIL.Image
import pytest
import transformers

from tests.models import tiny
from tests.server.live import live_server

GREEDY = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def picture(colour):
    file = io.BytesIO()
    PIL.Image.new("RGB", (16, 16), colour).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_each_prompt_of_a_batch_chooses_its_adapter(tiny_model_dir, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model_dir)
    adapted = tiny.save_peft_adapter(base, tmp_path, r=4, lora_alpha=32, target_modules=["v_proj", "down_proj"])
    prompt = base.dummy_inputs["input_ids"][:1, :2]
    expected = [model.generate(prompt, max_new_tokens=4, do_sample=False)[0, 2:].tolist() for model in (adapted, base)]
    with live_server(tiny_model_dir, lora_paths=[f"poet={tmp_path}"]) as server:
        replies = server.generate(input_ids=prompt.tolist() * 2, lora_path=["poet", None], sampling_params=GREEDY)
        assert server.refusal(text="a", lora_path=str(tmp_path))["param"] == "lora_path"
    assert [reply["output_ids"] for reply in replies] == expected
    assert expected[0] != expected[1]


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained(tiny.SMOLVLM, **sizes)
    processor.save_pretrained(folder)
    text = {"vocab_size": len(processor.tokenizer)}
    tiny.save_with_vision("idefics3", folder, text, image_token_id=processor.image_token_id)
    with live_server(str(folder), max_pending_images=2, page_size=4) as server:
        yield server


def test_a_converted_picture_can_be_extracted_from(vision):
    def confidence(colour):
        converted = vision.http.post("/convert?name=a.png", content=base64.b64decode(picture(colour))).json()
        body = {"text": converted["text"], "images": converted["images"], "json_schema": {"type": "boolean"}}
        return vision.http.post("/extract", json=body).json()["confidence"]

    assert confidence("red") != confidence("blue")


def test_each_way_to_send_an_image_gives_the_same_reply(vision):
    def score(**body):
        reply = vision.generate(**body, sampling_params=GREEDY, return_logprob=True)
        return reply["meta_info"]["output_token_logprobs"][0][0]

    question, red = {"type": "text", "text": "What colour?"}, picture("red")
    inline = score(messages=user({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{red}"}}, question))
    assert score(messages=user({"type": "image"}, question), image_data=[red]) == pytest.approx(inline, abs=1e-4)
    assert score(messages=user(question), image_data=red) == pytest.approx(inline, abs=1e-4)
    assert score(messages=user(question), image_data=picture("blue")) != pytest.approx(inline, abs=1e-4)
    assert score(text="Hi", image_data=red) == pytest.approx(score(text="<image>Hi", image_data=red), abs=1e-4)


def test_text_reaches_a_template_that_wants_parts_and_stays_text(vision):
    messages = [{"role": "user", "content": "Is <image> a tag?"}]
    tokens = vision.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert "Is <image> a tag?" in vision.http.post("/detokenize", json={"tokens": tokens}).json()["text"]
    assert vision.generate(messages=messages, image_data=picture("red"), sampling_params=GREEDY)["output_ids"]


@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"text": ["a", "b"], "image_data": [None, ["aGk="]]}, "image_data[1][0]", "not an image"),
        ({"text": "a", "image_data": __file__}, "image_data", "files are not opened"),
        ({"text": "<image><image>", "image_data": picture("red")}, "text", "2 <image> placeholders for 1"),
        ({"text": "a", "image_data": [picture("red")] * 3}, "image_data", "--max-pending-images"),
        ({"messages": user({"type": "image"})}, "image_data", "places for 1"),
        ({"messages": user({"type": "image_url", "image_url": "data:,?"})}, "messages[0].content[0]", "base64"),
    ],
)
def test_image_refusals(vision, body, param, cause):
    error = vision.refusal(**body)
    assert error["param"] == param
    assert cause in error["message"]


def test_embeddings():
    with live_server("sentence-transformers/all-MiniLM-L6-v2", is_embedding=True, allow_auto_truncate=True) as server:
        texts = ["A cat sat.", "A kitten was sitting.", "Tax law", "word " * 300, "word " * 254]
        replies = server.http.post("/encode", json={"text": texts, "rid": "e"}).json()
        cat, kitten, tax, cut, full = (reply["embedding"] for reply in replies)
        alone = server.http.post("/encode", json={"text": texts[0]}).json()
        assert "--is-embedding" in server.refusal(text="a")["message"]
        assert server.refusal(path="/encode", text="a", lora_path="x")["param"] == "lora_path"
        assert server.http.get("/health_generate").status_code == 200
    assert alone["embedding"] == pytest.approx(cat, abs=1e-5)
    assert sum(map(float.__mul__, cat, kitten)) > 0.5 > sum(map(float.__mul__, cat, tax))
    assert cut == pytest.approx(full, abs=1e-5)
    assert [replies[3]["meta_info"][key] for key in ("id", "prompt_tokens", "dropped_prompt_tokens")] == [
        "e_3",
        256,
        46,
    ]
