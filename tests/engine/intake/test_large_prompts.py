"""Requests that are large are handled in slices, with the result that one piece gives."""

import base64
import json
import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from structgen.engine.errors import RequestError
from structgen.engine.intake import images, prompts, windows
from structgen.engine.intake.prompts import PromptEncoder, TooLongError
from structgen.engine.intake.split import Batch, constraint_text, split_request
from structgen.engine.wire.requests import ChatOptions, GenerateOptions, GenerateRequest, Message
from structgen.engine.wire.sizes import is_large
from structgen.engine.wire.validation import parse
from structgen.server.openai import embedded_json

PROSE = (Path(__file__).parents[3] / "README.md").read_text()[:6000]
TEXTS = [PROSE, "a" * 9000, "1234567890" * 500, "🦊日本語" * 900, f"{PROSE[:999]}{' ' * 3000}<|im_end|>{PROSE[:999]}"]


@pytest.fixture
def short_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 1001)
    monkeypatch.setattr(prompts, "_WHOLE_CHARS", 1001)


@pytest.fixture(scope="module")
def encoder(tokenizer):
    return PromptEncoder(tokenizer)


def test_windows_give_the_tokens_of_the_whole_text(encoder, short_windows):
    for text in TEXTS:
        assert encoder.encode(text) == encoder.tokenizer.encode(text)


@pytest.mark.parametrize("kind", ["sentencepiece", "wordpiece"])
def test_also_where_a_window_gains_a_space_or_loses_some(kind, short_windows):
    if kind == "sentencepiece":
        backend, trainer = Tokenizer(models.BPE(unk_token="?")), trainers.BpeTrainer
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend, trainer = Tokenizer(models.WordPiece(unk_token="?")), trainers.WordPieceTrainer
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.train_from_iterator([*PROSE.splitlines(), "a" * 8], trainer(vocab_size=400, special_tokens=["?"]))
    for text in TEXTS:
        assert [one for run in windows.windowed_ids(backend, text) for one in run] == backend.encode(text).ids


def test_a_text_is_given_up_once_it_has_too_many_tokens(encoder, short_windows, monkeypatch):
    calls, encode = [], windows.encode_window
    monkeypatch.setattr(windows, "encode_window", lambda *arguments: calls.append(1) or encode(*arguments))
    with pytest.raises(TooLongError):
        encoder.encode(PROSE * 100, most=500)
    assert len(calls) < 10


def test_many_tokens_decode_as_few_do(encoder):
    assert encoder.decode(encoder.encode(PROSE) * 20, skip_special_tokens=False) == PROSE * 20


def test_a_conversation_is_bounded_before_it_is_rendered(encoder):
    turn = Message(role="user", content="a")
    with pytest.raises(RequestError, match="10001 turns"):
        encoder.render([turn] * 10_001, ChatOptions())
    with pytest.raises(RequestError, match="tools, calls and template variables"):
        encoder.render([turn], ChatOptions(tools=[{"enum": [0.5] * 300_000}]))


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input_ids": [1] * 5000 + [-1]}, "input_ids[5000]"),
        ({"input_ids": [[1], [1] * 3000 + ["x"]]}, "input_ids[1][3000]"),
        ({"messages": [{"role": "user"}] * 2500 + [{"role": "x"}]}, "messages[2500].role"),
        (
            {"sampling_params": {"logit_bias": dict.fromkeys(map(str, range(3000)), 1) | {"3000": "x"}}},
            "logit_bias.3000",
        ),
        ({"sampling_params": dict.fromkeys(map(str, range(300)), 1)}, "sampling_params"),
    ],
)
def test_a_fault_in_a_later_slice_keeps_its_place(body, param):
    with pytest.raises(RequestError) as refusal:
        parse(GenerateRequest, body)
    assert refusal.value.param.endswith(param)


def test_prompts_share_the_text_of_a_shared_schema():
    request = parse(GenerateRequest, {"text": ["a", "b"], "sampling_params": [{}, {}], "json_schema": {"type": "null"}})
    first, second = split_request(request, Batch(request), GenerateOptions())
    assert first.constraint.text is second.constraint.text


def test_a_large_schema_is_written_as_a_small_one_is_and_a_huge_one_is_refused():
    schema = {"enum": ["é", 1.5, None, 10**30] * 9000}
    assert is_large(schema) and constraint_text(schema, "json_schema") == json.dumps(schema)
    with pytest.raises(RequestError, match="larger than the limit"):
        constraint_text({"enum": [10**4000] * 1000}, "json_schema")


def test_json_inside_strings_is_counted_together():
    text = json.dumps({"note": "[]," * 100_000})
    embedded_json.check_count([text, text], "messages")
    assert embedded_json.loads(text) == json.loads(text)
    with pytest.raises(RequestError, match="more than 400000 values"):
        embedded_json.check_count(["[" + "[]," * 20_000 + "0]"] * 21, "messages")


def test_base64_in_slices(monkeypatch):
    monkeypatch.setattr(images, "_SLICE_CHARS", 13)
    for size in range(40, 70):
        data = random.Random(size).randbytes(size)
        assert images._from_base64(base64.encodebytes(data).decode(), 0) == data
    with pytest.raises(ValueError, match="adding"):
        images._from_base64("QQ==" * 20, 0)
