"""Greedy output on a real model equals transformers', however the engine came to compute it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from structgen_grammars import Constraint, GrammarCompiler
from tests.engine.core.driver import Driver, spec
from tests.models_used import SMOL

LENGTH = 16
QUESTIONS = ["Name three rivers of Europe.", "Why is the sky blue? Answer like a pirate.", "Count from one to twenty."]


@pytest.fixture(scope="module")
def prompts(tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]


@pytest.fixture(scope="module")
def expected(prompts):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    outputs = [model.generate(torch.tensor([ids]), max_new_tokens=LENGTH, do_sample=False) for ids in prompts]
    return [output[0, len(ids) :].tolist() for ids, output in zip(prompts, outputs, strict=True)]


def test_alone_in_a_mixed_batch_and_with_a_warm_cache(tokenizer, prompts, expected):
    schema = GrammarCompiler(tokenizer).lower(Constraint("json_schema", '{"type": "array"}'))
    with Driver(SMOL, dtype="float32") as driver:
        alone = driver.one(prompts[0], LENGTH)
        assert (alone.tokens, alone.cached_tokens) == (expected[0], 0)

        assert driver.call("flush_cache")
        others = [spec(prompts[1], 5, constraint=schema), spec(prompts[2], 9, temperature=1.0, frequency_penalty=1.0)]
        mixed = driver.run(*(spec(ids, LENGTH) for ids in prompts), *others)
        assert [outcome.tokens for outcome in mixed[:3]] == expected

        warm = driver.run(*(spec(ids, LENGTH) for ids in prompts))
        assert [outcome.tokens for outcome in warm] == expected
        page_size = driver.core.info.page_size
        assert all(len(ids) - out.cached_tokens <= page_size for ids, out in zip(prompts, warm, strict=True))


def test_with_chunked_prefill_and_after_a_preemption(prompts, expected):
    with Driver(SMOL, dtype="float32", chunked_prefill_size=7, max_total_tokens=80, page_size=4) as driver:
        outcomes = driver.run(*(spec(ids, LENGTH) for ids in prompts))
    assert [outcome.tokens for outcome in outcomes] == expected
    assert any(outcome.num_preemptions for outcome in outcomes)
