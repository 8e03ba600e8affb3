"""Servers that the tests of this folder share."""

import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed

from structgen.engine.intake.prompts import PromptEncoder
from tests.server.openai import templates
from tests.server.openai.puppet import puppet_of

CONTROL_TOKENS = ["<|im_start|>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
MARKUP_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


@pytest.fixture(scope="package")
def marked_model_dir(tmp_path_factory):
    """A tiny model with every family's marker tokens. Its small vocabulary makes a server start quickly."""
    words = ByteLevelBPETokenizer()
    corpus = [*(getattr(templates, name) for name in ("QWEN", "LLAMA3")), '</think>{"a": "b"}}\n\n{"c": 1}, {"d"}]']
    words.train_from_iterator(corpus, min_frequency=1, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, eos_token="<|im_end|>")
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(MARKUP_TOKENS)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    set_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape))
    model.generation_config = GenerationConfig(do_sample=True, top_k=1, eos_token_id=tokenizer.eos_token_id)
    folder = tmp_path_factory.mktemp("marked")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="package")
def smol(tiny_model_dir):
    """SmolLM2's tokenizer and template, which know neither tools nor thinking."""
    with puppet_of(tiny_model_dir, served_model_name="acme/tiny") as puppet:
        yield puppet


@pytest.fixture(scope="package")
def qwen(marked_model_dir):
    with puppet_of(marked_model_dir, chat_template=templates.QWEN) as puppet:
        yield puppet


@pytest.fixture(scope="package")
def llama3(marked_model_dir):
    with puppet_of(marked_model_dir, chat_template=templates.LLAMA3) as puppet:
        yield puppet


@pytest.fixture(scope="package")
def mistral_list(marked_model_dir):
    with puppet_of(marked_model_dir, chat_template=templates.MISTRAL_LIST) as puppet:
        yield puppet


@pytest.fixture(scope="package")
def mistral(marked_model_dir):
    with puppet_of(marked_model_dir, chat_template=templates.MISTRAL) as puppet:
        yield puppet


@pytest.fixture
def prompts(monkeypatch):
    """The conversations that a model was given during the test, as its template rendered them."""
    seen, encode_chat = [], PromptEncoder.encode_chat

    def record(self, messages, chat, rendered, *rest):
        seen.append(rendered)
        return encode_chat(self, messages, chat, rendered, *rest)

    monkeypatch.setattr(PromptEncoder, "encode_chat", record)
    return seen
