import json
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from structgen_grammars import Constraint, GrammarCompiler, Vocabulary
from tests.grammars.driving import admits, after, allowed, random_text

AWKWARD = ["a cat", " a  cat ", "e\u0301 é", "▁a", "猫\n🦊", "</s><unk>", "<|im_end|><think>"]
SPECIALS = ["<unk>", "<s>", "</s>"]


def wrap(backend):
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def sentencepiece(style):
    """The ways in which Llama 2, Mistral and Unigram tokenizers put a space in front of the text."""
    pieces = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *'▁act{"', "▁a", "▁c", "at", "▁cat", "▁{", '{"']
    if style == "unigram":
        model = models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0, byte_fallback=True)
    else:
        merges = [("▁", "a"), ("▁", "c"), ("a", "t"), ("▁c", "at"), ("▁", "{"), ("{", '"')]
        model = models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True)
    backend = Tokenizer(model)
    if style == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.normalizer = normalizers.NFKC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=style == "unigram")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return wrap(backend)


def spelling(vocabulary, tokens):
    return [vocabulary.token_bytes(token) for token in tokens]


@pytest.mark.parametrize("style", ["normalizer", "metaspace", "unigram"])
def test_sentencepiece_adds_and_strips_no_space(style, backend):
    compiler = GrammarCompiler(sentencepiece(style), backend=backend)
    vocabulary = compiler.vocabulary
    assert spelling(vocabulary, vocabulary.encode(b"a cat")) == [b"a", b" cat"]
    for text in AWKWARD:
        assert b"".join(spelling(vocabulary, compiler.choice([text]).matcher().accept_forced())) == text.encode()
    matcher = compiler.json_schema({"type": "object", "properties": {"a": {"type": "null"}}}).matcher()
    assert set(spelling(vocabulary, allowed(matcher))) == {b"{", b'{"'}


def test_a_byte_level_tokenizer_that_adds_a_space_and_normalises():
    pieces = [*SPECIALS, *pre_tokenizers.ByteLevel.alphabet()]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.normalizer, backend.decoder = normalizers.NFC(), decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    vocabulary = Vocabulary.from_tokenizer(wrap(backend))
    for text in AWKWARD:
        assert b"".join(spelling(vocabulary, vocabulary.encode(text.encode()))) == text.encode()


def test_text_never_encodes_to_a_marker_unless_asked(marked_vocabulary):
    tokens = marked_vocabulary.encode(b"<|im_start|><think>")
    assert set(tokens).isdisjoint(marked_vocabulary.markers.values())
    think = marked_vocabulary.markers["<think>"]
    assert marked_vocabulary.encode(b"<|im_start|><think>", markup=True)[-1] == think
    assert (marked_vocabulary.is_special(think), marked_vocabulary.token_bytes(think)) == (False, b"<think>")
    assert (marked_vocabulary.is_special(1), marked_vocabulary.token_bytes(1)) == (True, b"<|im_start|>")


@pytest.mark.parametrize("change", [-2, -1, 0, 50])
def test_masks_may_be_narrower_or_wider_than_the_tokenizer(backend, change):
    tokenizer = sentencepiece("metaspace")
    compiler = GrammarCompiler(tokenizer, vocab_size=len(tokenizer) + change, backend=backend)
    grammar = compiler.regex(r'\{".*')
    assert grammar.matcher().num_words == -(-(len(tokenizer) + change) // 32)
    assert admits(grammar, '{"a cat')
    assert max(allowed(after(grammar, '{"'))) == len(tokenizer) + min(0, change) - 1


def test_an_ordinary_token_that_ends_the_output_is_never_text(backend):
    tokenizer = sentencepiece("metaspace")
    cat = tokenizer.convert_tokens_to_ids("▁cat")
    grammar = GrammarCompiler(tokenizer, eos_token_ids=[2, cat], backend=backend).json_schema({"type": "string"})
    assert allowed(after(grammar, '"a')).isdisjoint({2, cat})
    assert admits(grammar, '"a cat"') and allowed(after(grammar, '"a"')) == {2, cat}


@pytest.mark.parametrize("schema", [{"type": "string"}, {"type": "string", "maxLength": 3}])
def test_strings_hold_only_what_json_and_utf8_allow(byte_vocabulary, backend, schema):
    grammar = GrammarCompiler(byte_vocabulary, backend=backend).json_schema(schema)
    for data in (b"\t", b"\n", rb'\ud800"', b"\xff", b"\x80", b"\xc0", b"\xed\xa0", b"\xe0\x80"):
        matcher = after(grammar, '"')
        assert not all(byte in allowed(matcher) and matcher.accept(byte) for byte in data), data
    assert admits(grammar, r'"\n\"🦊"')
    rng = random.Random(0)
    for text in filter(None, (random_text(grammar, rng) for _ in range(5))):
        assert len(json.loads(text)) <= schema.get("maxLength", 200)


def test_tokenizers_that_cannot_serve_are_refused():
    word_pieces = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(SPECIALS)}, unk_token="<unk>"))
    with pytest.raises(ValueError, match="WordPiece is neither"):
        GrammarCompiler(wrap(word_pieces))
    with pytest.raises(ValueError, match="no end-of-sequence token"):
        GrammarCompiler(sentencepiece("metaspace"), eos_token_ids=[5000])


def test_added_tokens_for_html_are_ordinary_text_and_markup_is_not(backend):
    tokenizer = sentencepiece("metaspace")
    tokenizer.add_tokens(["<td>", "</b>", "<think>"])
    cell, bold, think = tokenizer.convert_tokens_to_ids(["<td>", "</b>", "<think>"])
    compiler = GrammarCompiler(tokenizer, backend=backend)
    matcher = after(compiler.json_schema({"type": "string"}), '"a')
    assert {cell, bold} <= allowed(matcher) and matcher.accept(cell)
    assert list(compiler.vocabulary.markup) == [think]


@pytest.mark.parametrize(
    ("kind", "text", "whole"),
    [
        ("choice", '["cat", "act"]', " cat"),
        ("json_schema", '{"type": "boolean"}', " true"),
        ("ebnf", 'root ::= "(" root ")" | "cat"', " (cat)"),
        ("regex", "a? cat", " cat"),
        ("regex", "[^x]at", "cat"),
    ],
)
def test_a_space_comes_first_on_request_unless_the_text_may_have_its_own(backend, tmp_path, kind, text, whole):
    backend = "auto" if (backend, kind) == ("outlines", "ebnf") else backend  # It has no recursion.
    for _ in range(2):  # The second may come from the disk.
        compiler = GrammarCompiler(sentencepiece("metaspace"), backend=backend, cache_dir=tmp_path)
        grammar = compiler.compile(Constraint(kind, text, space_first=True))
        assert grammar.lowered.constraint.space_first == (kind != "regex")
        assert admits(grammar, whole) and not admits(grammar, " " + whole)
        assert kind == "regex" or not admits(grammar, whole[1:])
