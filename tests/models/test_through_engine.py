"""The model's features as a user meets them."""

import base64
import io
import os
import signal

import pytest
import torch
import transformers
from PIL import Image

from structgen import Engine
from structgen.engine.errors import EngineError
from structgen.models.decoder import DecoderModel
from tests.models import tiny
from tests.models.through_core import check_through_core
from tests.models.tiny import LONGROPE, SWITCH
from tests.models_used import SMOL

NEW_TOKENS = 8
GREEDY = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
SMALL = {"dtype": "float32", "page_size": 4, "max_total_tokens": 1024, "chunked_prefill_size": 16}
PROMPT = list(range(20, 45))


def start(folder, **flags):
    return Engine(folder, **{"tokenizer_path": SMOL} | SMALL | flags)


def generate(engine, prompts, **fields):
    return [reply["output_ids"] for reply in engine.generate(input_ids=prompts, sampling_params=GREEDY, **fields)]


def square(colour):
    image, file = Image.new("RGB", (20, 20), colour), io.BytesIO()
    image.save(file, "PNG")
    return image, base64.b64encode(file.getvalue()).decode()


@torch.no_grad()
def greedy(reference, prompt, **inputs):
    ids = list(prompt)
    for _ in range(NEW_TOKENS):
        ids.append(reference(input_ids=torch.tensor([ids]), use_cache=False, **inputs).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


def test_adapters_share_a_batch_but_no_cached_prefix(saved, tmp_path):
    folder, reference = saved("llama")
    peft = {
        name: tiny.save_peft_adapter(reference, tmp_path / name, r=rank, target_modules="all-linear")
        for name, rank in (("a", 2), ("b", 4))
    }
    expected = [greedy(model, PROMPT) for model in (peft["a"], reference, peft["b"])]
    assert len(set(map(tuple, expected))) == 3
    with start(folder, lora_paths={name: tmp_path / name for name in peft}) as engine:
        for _cold_then_warm in range(2):
            assert generate(engine, [PROMPT] * 3, lora_path=["a", None, "b"]) == expected


def test_an_edit_takes_effect_despite_a_warm_cache(tmp_path):
    def edit(model):
        model.model.layers[0].mlp.forward = torch.sin

    reference = tiny.save("llama", tmp_path)
    with start(tmp_path) as engine:
        before = generate(engine, [PROMPT])
        assert engine.apply_model(edit) == [edit(reference)]
        assert before != generate(engine, [PROMPT]) == [greedy(reference, PROMPT)]


def test_longrope_follows_each_requests_own_length(tmp_path):
    reference = tiny.save("phi3", tmp_path, **LONGROPE)
    stays_short, crosses, starts_long = PROMPT[:6], PROMPT[: SWITCH - 3], PROMPT
    prompts = [starts_long, crosses, stays_short]
    with start(tmp_path) as engine:
        for _cold_then_warm in range(2):
            assert generate(engine, prompts) == [greedy(reference, prompt) for prompt in prompts]


def test_two_ranks_equal_one_and_a_dead_rank_stops_the_engine(tmp_path):
    """GLM's plan gathers activations, and its one KV head is held by both ranks."""
    reference = tiny.save("glm", tmp_path, num_key_value_heads=1)
    prompts = [PROMPT, PROMPT[:5]]
    with start(tmp_path, tp_size=2, device="cpu") as engine:
        assert generate(engine, prompts) == [greedy(reference, prompt) for prompt in prompts]
        os.kill(engine.apply_model(lambda _: os.getpid())[1], signal.SIGKILL)
        with pytest.raises(Exception, match="rank 1 was killed by signal 9"):
            generate(engine, prompts)


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", "gpt_oss"])
def test_logits_match_whatever_the_engine_does(saved, family):
    folder, reference = saved(family, with_tokenizer=True)
    prompts = [(PROMPT * 2, ()), (PROMPT + PROMPT[::-1][:14], ())]
    check_through_core(folder, prompts, lambda _, ids: reference(torch.tensor([ids]), use_cache=False).logits[0])


def test_embeddings(saved):
    folder = saved("qwen3")[0]
    with Engine(folder, tokenizer_path=SMOL, is_embedding=True, dtype="float32") as engine:
        found = [reply["embedding"] for reply in engine.encode(input_ids=[PROMPT, PROMPT[:3]])]
    torch.testing.assert_close(
        torch.tensor(found), tiny.load(folder, is_embedding=True).embed([PROMPT, PROMPT[:3]]).cpu()
    )


def test_the_prefix_cache_tells_images_apart_and_forgets_one_that_failed(tmp_path, monkeypatch):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained(tiny.SMOLVLM, **sizes)
    processor.save_pretrained(tmp_path)
    reference = tiny.save_with_vision(
        "idefics3", tmp_path, {"vocab_size": len(processor.tokenizer)}, image_token_id=processor.image_token_id
    )
    text, outputs, cached = "<image> What is it?", [], []
    with start(tmp_path, tokenizer_path=tmp_path) as engine:
        with monkeypatch.context() as patch, pytest.raises(EngineError, match="could not encode the image"):
            patch.setattr(DecoderModel, "image_embeddings", lambda *_: 1 / 0)
            engine.generate(text, GREEDY, image_data=square("red")[1])
        for colour in ("red", "blue", "red"):
            image, image_data = square(colour)
            reply = engine.generate(text, GREEDY, image_data=image_data)
            inputs = processor(text=text, images=[image], return_tensors="pt")
            prompt = inputs["input_ids"][0].tolist()
            assert reply["output_ids"] == greedy(reference, prompt, pixel_values=inputs["pixel_values"])
            outputs.append(reply["output_ids"])
            cached.append(reply["meta_info"]["cached_tokens"])
    assert outputs[0] != outputs[1]
    assert cached[0] == cached[1] == 0 < cached[2]
