"""Output text is the tokens' bytes, exactly."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from structgen.engine.inflight.detokenizer import Detokenizer
from structgen_grammars import Vocabulary


@pytest.fixture(scope="module")
def sentencepiece():
    pieces = ["<unk>", "</s>", "[CALL]", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁yes", "."]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", extra_special_tokens=["[CALL]"])


def decode(vocabulary, ids, *, constrained=False, skip_special=True):
    detokenizer = Detokenizer(vocabulary, skip_special=skip_special, constrained=constrained)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


@pytest.mark.parametrize("skip", [True, False])
def test_random_tokens_decode_as_the_tokenizer_does(tokenizer, skip):
    vocabulary, rng = Vocabulary.from_tokenizer(tokenizer), random.Random(0)
    for _ in range(500):
        ids = [rng.randrange(rng.choice([260, len(tokenizer)])) for _ in range(12)]
        assert decode(vocabulary, ids, skip_special=skip) == tokenizer.decode(ids, skip_special_tokens=skip)


@pytest.mark.parametrize(
    ("pieces", "free", "constrained"),
    [
        (["▁yes", "▁", "."], " yes .", " yes ."),
        (["<0xE7>", "<0x8C>", "<0xAB>"], "猫", "猫"),
        ([".", "<0xE7>", "<0x8C>"], ".\ufffd", "."),
        (["[CALL]", ".", "</s>"], ".", "[CALL]."),
    ],
)
def test_sentencepiece(sentencepiece, pieces, free, constrained):
    vocabulary, ids = Vocabulary.from_tokenizer(sentencepiece), sentencepiece.convert_tokens_to_ids(pieces)
    assert (decode(vocabulary, ids), decode(vocabulary, ids, constrained=True)) == (free, constrained)


def test_a_special_token_can_be_shown_alone(tokenizer):
    detokenizer = Detokenizer(Vocabulary.from_tokenizer(tokenizer), skip_special=True, constrained=False, shown={1})
    assert [detokenizer.push(token) for token in (0, 1)] == ["", "<|im_start|>"]
