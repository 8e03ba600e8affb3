"""A prompt that opens as an earlier one did gets the tokens that it would get alone."""

import random
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from structgen.engine.intake import openings
from structgen.engine.intake.openings import Openings

PROSE = (Path(__file__).parents[3] / "README.md").read_text()[:6000]
PIECES = [
    *PROSE.split()[:40],
    *"   \n\t'é\u0301🦊語",
    " " * 70,
    "\n \t" * 30,
    "1234567" * 9,
    "a" * 200,
    "<|im_",
    "end|>",
]


@pytest.fixture(params=["byte-level", "sentencepiece", "unigram"])
def backend(request, tokenizer):
    if request.param == "byte-level":
        return tokenizer.backend_tokenizer
    if request.param == "sentencepiece":
        backend, trainer = Tokenizer(models.BPE(unk_token="?")), trainers.BpeTrainer(vocab_size=400)
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(vocab_size=400, unk_token="?")
        backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    backend.train_from_iterator([*PROSE.splitlines(), "a" * 8, "?"], trainer)
    backend.add_special_tokens(["<|im_end|>"])
    return backend


@pytest.fixture
def tokenized(monkeypatch):
    """How many characters each call of the tokenizer was given."""
    sizes, encode = [], openings.encode_window

    def record(backend, text, start, size):
        sizes.append(len(text) - start)
        return encode(backend, text, start, size)

    monkeypatch.setattr(openings, "encode_window", record)
    return sizes


def test_the_tokens_do_not_depend_on_earlier_prompts(backend):
    rng = random.Random(0)
    for _ in range(150):
        known, head = Openings(backend), PROSE[: rng.randrange(200, 900)] + "".join(rng.choices(PIECES, k=12))
        for _ in range(4):
            text = head + "".join(rng.choices(PIECES, k=rng.randrange(6)))
            assert known.encode(text, "") == backend.encode(text, add_special_tokens=False).ids


def test_only_the_end_is_tokenized_again_and_only_under_one_salt(tokenizer, tokenized):
    known, head = Openings(tokenizer.backend_tokenizer), "Find the name in the text. " * 50
    known.encode(head + "Ann", "").clear()
    assert known.encode(head + "Bob", "") == tokenizer.encode(head + "Bob", add_special_tokens=False)
    known.encode(head + "Bob", "another")
    assert [size > 200 for size in tokenized] == [True, False, True]
