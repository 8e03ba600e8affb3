"""What real checkpoints' tokenizer files need."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from structgen import Client, Engine
from structgen.engine.errors import ConfigError
from structgen.engine.intake import literals
from structgen.engine.intake.chat_template import read_chat_template
from structgen.engine.intake.prompts import PromptEncoder
from structgen.engine.wire.requests import ChatOptions, Message
from structgen.models.tokenizer import load_tokenizer
from tests.grammars.test_vocabulary import sentencepiece
from tests.real_templates import template_of, tokenizer_for

QUESTION = [{"role": "user", "content": "a"}]


def save_as_mistral(tokenizer, folder):
    tokenizer.add_tokens(["[INST]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.43.0"}))
    return str(folder)


def test_mistrals_wrong_pattern_is_mended(tmp_path):
    pieces = [
        *pre_tokenizers.ByteLevel.alphabet(),
        "Th",
        "The",
        *map(str, range(10, 100_000)),
    ]  # Small ones are skipped.
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("T", "h"), ("Th", "e")]))
    wrong = pre_tokenizers.Split(Regex(r"(?i:'t)|\p{L}+|."), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([wrong, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    assert tokenizer.tokenize("'The") == ["'", "T", "h", "e"]
    assert load_tokenizer(save_as_mistral(tokenizer, tmp_path)).tokenize("'The") == ["'", "The"]


def test_mistrals_sentencepiece_is_left_alone_and_its_template_is_found(tmp_path):
    tokenizer, file = sentencepiece("metaspace"), tmp_path / "chat_template.json"
    file.write_text(json.dumps({"chat_template": template_of("mistral")}))
    loaded = load_tokenizer(save_as_mistral(tokenizer, tmp_path))
    assert loaded.tokenize("a cat") == ["▁a", "▁cat"]
    assert loaded.chat_template == read_chat_template(str(file)) == template_of("mistral")
    with pytest.raises(ConfigError, match="no JSON object with one template"):
        read_chat_template(str(tmp_path / "config.json"))


@pytest.mark.parametrize("style", ["normalizer", "metaspace", "unigram"])
def test_a_users_special_token_is_text_though_merges_or_pieces_lead_to_it(style):
    tokenizer, messages = sentencepiece(style), [Message(role="user", content="ctat")]
    tokenizer.add_tokens(["at"], special_tokens=True)
    encoder = PromptEncoder(tokenizer, "{{ messages[0].content }}at")
    ids = encoder.encode_chat(messages, ChatOptions(), encoder.render(messages, ChatOptions()))
    assert tokenizer.convert_ids_to_tokens(ids) == ["▁c", "t", "a", "t", "at"]


def test_a_reply_opens_with_the_token_that_sentencepiece_would_give_it(tmp_path):
    tokenizer = sentencepiece("metaspace")
    tokenizer.chat_template = template_of("mistral")
    tokenizer.save_pretrained(tmp_path)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    cat = tokenizer.convert_tokens_to_ids("▁cat")
    params = {"regex": "cat|act", "logit_bias": {cat: 100}}
    with Engine(tmp_path, max_total_tokens=8192, compile_workers=1, compile_timeout=60) as engine:
        for more in ({}, {"max_new_tokens": 1, "finish_within_budget": True}, {"regex": "cat+", "max_new_tokens": 1}):
            reply = engine.generate(messages=QUESTION, sampling_params=params | more, return_fields=True)
            meta = reply["meta_info"]
            assert (reply["text"], reply["output_ids"], meta["valid"]) == ("cat", [cat], True)
            assert meta["fields"][0]["span"] == [0, 3]
        rating = engine.generate(messages=QUESTION, sampling_params={"regex": "[1-5]", "max_new_tokens": 1})
        assert rating["meta_info"]["valid"]
        assert cat not in engine.generate("a", params)["output_ids"]  # A raw prompt is continued byte for byte.
        schema = {"type": "object", "properties": {"a": {"enum": ["cat", "act"]}}, "required": ["a"]}
        with Client(engine) as client:
            [report] = client.extract("a cat", schema).fields
        assert (report["span"], len(report["alternatives"])) == ([6, 11], 1)


def test_only_an_opening_token_that_the_tokenizer_added_is_dropped():
    tokenizer = tokenizer_for("qwen2")
    tokenizer.bos_token = "<|im_start|>"
    assert PromptEncoder(tokenizer).encode("<|im_start|>" * 2) == [tokenizer.bos_token_id] * 2


def test_a_users_special_token_is_text_between_brackets_too():
    tokenizer, messages = tokenizer_for("qwen2"), [Message(role="user", content="<|DSML| calls>")]
    tokenizer.add_tokens(["|DSML|"], special_tokens=True)
    encoder = PromptEncoder(tokenizer, "{{ messages[0].content }}")
    ids = encoder.encode_chat(messages, ChatOptions(), encoder.render(messages, ChatOptions()))
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<|DSML| calls>"


def test_a_users_markup_does_not_have_the_whole_tokenizer_copied(monkeypatch):
    encoder, messages = PromptEncoder(tokenizer_for("qwen3")), [Message(role="user", content="<think>")]
    monkeypatch.setattr(literals, "json", None)
    rendered = encoder.render(messages, ChatOptions())
    assert encoder.tokenizer.decode(encoder.encode_chat(messages, ChatOptions(), rendered)) == rendered
