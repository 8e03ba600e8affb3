"""The list of models, adapters, embeddings and images."""

import base64
import io

import openai
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from tests.models.tiny import SMOLVLM
from tests.server.live import live_server
from tests.server.openai import templates
from tests.server.openai.puppet import QUESTION, client_of, function, puppet_of
from tests.server.openai.responses.caller import flat


def test_the_served_model_is_listed_and_found(smol):
    [card] = smol.client.models.list()
    assert (card.id, card.object, card.max_model_len) == ("acme/tiny", "model", 2048)
    assert smol.client.models.retrieve("acme/tiny") == card
    assert smol.server.http.get("/v1/models/acme/tiny").json()["id"] == "acme/tiny"
    with pytest.raises(openai.NotFoundError) as caught:
        smol.client.models.retrieve("other")
    assert caught.value.code == "model_not_found"


def test_any_name_serves_for_the_base_model(smol):
    arguments = {**smol.saying("Yes"), "model": "llama3:8b"}
    assert smol.client.chat.completions.create(messages=QUESTION, **arguments).choices[0].message.content == "Yes"


def test_the_models_name_chooses_an_adapter(marked_model_dir, tmp_path):
    name = "base_model.model.model.layers.0.mlp.down_proj.lora_{}.weight"
    weights = torch.randn(2, 16, generator=torch.Generator().manual_seed(0)) * 10
    save_file(
        {name.format("A"): weights, name.format("B"): weights.T.contiguous()}, tmp_path / "adapter_model.safetensors"
    )
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 8}')
    flags = {"lora_paths": {"sql": str(tmp_path)}, "served_model_name": "base", "chat_template": templates.GEMMA}
    with puppet_of(marked_model_dir, **flags) as puppet:

        def answer(model, **fields):
            arguments = {"model": model, "messages": QUESTION, "max_tokens": 8, "extra_body": fields}
            return puppet.client.chat.completions.create(**arguments).choices[0].message.content

        assert answer("base:sql") == answer("sql") == answer("base", lora_path="sql") != answer("base")
        assert [(card.id, card.parent) for card in puppet.client.models.list()] == [("base", None), ("sql", "base")]
        assert puppet.client.models.retrieve("base:sql").id == "sql"
        assert puppet.refusal(model="other:sqll")["param"] == "model"
        assert puppet.refusal(model="base:sql", lora_path="other")["param"] == "lora_path"


def test_embeddings_are_the_native_ones_in_either_encoding(marked_model_dir, smol):
    texts = ["one", "two and three"]
    with live_server(marked_model_dir, is_embedding=True) as server, client_of(server) as client:
        native = server.http.post("/encode", json={"text": texts}).json()
        ids = server.http.post("/tokenize", json={"prompt": texts}).json()["tokens"]
        for arguments in ({"input": texts}, {"input": ids, "encoding_format": "float", "dimensions": 16}):
            reply = client.embeddings.create(model="m", **arguments)
            assert [entry.index for entry in reply.data] == [0, 1]
            assert [e.embedding for e in reply.data] == [pytest.approx(one["embedding"], abs=1e-5) for one in native]
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
        assert len(client.embeddings.create(model="m", input="one").data) == 1
        for arguments, param in [({"input": "a", "dimensions": 8}, "dimensions"), ({"input": ["a", ""]}, "input[1]")]:
            with pytest.raises(openai.BadRequestError) as caught:
                client.embeddings.create(model="m", **arguments)
            assert caught.value.param == param
        with pytest.raises(openai.BadRequestError, match="is-embedding"):
            client.chat.completions.create(model="m", messages=QUESTION)
    assert "--is-embedding" in smol.refusal("embeddings", input="a")["message"]


def image_part(colour):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), colour).save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def save_tiny_smolvlm(folder):
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}, "image_seq_len": 1}
    transformers.AutoProcessor.from_pretrained(SMOLVLM, **sizes).save_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(SMOLVLM)
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config.text_config.update({**small, "num_key_value_heads": 1, "head_dim": 16})
    config.vision_config.update({**small, "image_size": 64})
    transformers.set_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)


def test_image_parts_reach_the_model_also_beside_tools(tmp_path):
    save_tiny_smolvlm(tmp_path)
    with puppet_of(str(tmp_path)) as puppet:

        def first_logprob(colour):
            messages = [{"role": "user", "content": [image_part(colour), {"type": "text", "text": "What is it?"}]}]
            arguments = {"model": "m", "messages": messages, "tools": [function("see")], "temperature": 0}
            reply = puppet.client.chat.completions.create(**arguments, max_tokens=1, logprobs=True)
            return reply.choices[0].logprobs.content[0].logprob

        red = first_logprob("red")
        assert first_logprob("red") == pytest.approx(red, abs=1e-5) != first_logprob("blue")
        image = {"type": "input_image", "image_url": image_part("red")["image_url"]["url"]}
        items = [{"role": "user", "content": [image, {"type": "input_text", "text": "What is it?"}]}]
        arguments = {"model": "m", "input": items, "tools": [flat(function("see"))], "temperature": 0}
        reply = puppet.client.responses.create(**arguments, max_output_tokens=1, top_logprobs=1)
        assert reply.output[0].content[0].logprobs[0].logprob == pytest.approx(red, abs=1e-5)
        broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
        error = puppet.refusal(messages=[{"role": "user", "content": [broken]}], tools=[function("see")])
        assert error["param"] == "messages[0].content[0]"
