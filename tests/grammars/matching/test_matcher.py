"""What every back end's matcher promises."""

import json
import random

import numpy as np
import pytest
import torch

from structgen_grammars import GrammarCompiler, GrammarLimitError, MaskFiller
from structgen_grammars.backends.llguidance import program
from tests.grammars.driving import admits, after, allowed, random_text, tokens_of

RECORDS = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}, "size": {"type": "integer", "minimum": 0, "maximum": 99}},
        "required": ["colour"],
    },
    "maxItems": 3,
}


@pytest.fixture
def forced(compiler_for, backend):
    return compiler_for(backend)


def test_the_forced_back_end_is_the_one_used(forced, backend):
    grammars = [forced.regex("a+"), forced.choice(["a"]), forced.ebnf('root ::= "a"'), forced.json_schema(RECORDS)]
    assert {grammar.backend for grammar in grammars} == {backend}


def test_every_eos_and_only_eos_follows_the_end(forced):
    matcher = after(forced.regex("yes|no"), "yes")
    assert matcher.is_complete() and matcher.is_finished()
    assert allowed(matcher) == {0, 2}
    assert matcher.forced_tokens() == []


def test_a_number_may_end_or_go_on(forced):
    grammar = forced.json_schema({"type": "integer"})
    matcher, (digit,) = after(grammar, "12"), tokens_of(forced.vocabulary, "3")
    assert {0, 2, digit} <= allowed(matcher)
    assert matcher.is_complete() and not matcher.is_finished()
    assert matcher.accept(2)
    assert matcher.is_finished() and allowed(matcher) == {0, 2} and not matcher.accept(digit)
    matcher.rollback(1)
    assert matcher.accept(digit)


def test_only_the_empty_text(forced):
    matcher = forced.choice([""]).matcher()
    assert matcher.is_finished() and allowed(matcher) == {0, 2}


def test_a_refused_token_changes_nothing(forced):
    vocabulary, matcher = forced.vocabulary, after(forced.regex(r"[a-c]+\d"), "ab")
    before = allowed(matcher)
    for token in (*tokens_of(vocabulary, "about"), 0, 1, 2, vocabulary.size - 1, vocabulary.size, -1, 2**40):
        assert not matcher.accept(token)
    assert allowed(matcher) == before


def test_control_tokens_and_padding_are_never_text(forced):
    vocabulary, matcher = forced.vocabulary, after(forced.json_schema({"type": "string"}), '"a')
    assert len(allowed(matcher)) > 40_000
    assert not any(map(vocabulary.is_special, allowed(matcher)))


def test_a_control_tokens_name_is_forced_as_plain_text(forced):
    tokens = forced.choice(["<|im_end|><|im_start|>"]).matcher().accept_forced()
    assert b"".join(map(forced.vocabulary.token_bytes, tokens)) == b"<|im_end|><|im_start|>"
    assert not any(map(forced.vocabulary.is_special, tokens))


def test_one_token_may_span_several_parts(forced):
    (token,) = tokens_of(forced.vocabulary, '":"')
    grammar = forced.json_schema(RECORDS, whitespace="compact")
    assert after(grammar, '[{"colour').accept(token)
    matcher = after(grammar, '[{"colour":"red","size')
    assert not matcher.accept(token)
    assert all(map(matcher.accept, tokens_of(forced.vocabulary, '":1}]'))) and matcher.is_finished()


def test_characters_that_exist_only_as_byte_pieces(backend, byte_vocabulary):
    grammar = GrammarCompiler(byte_vocabulary, backend=backend).json_schema({"enum": ["猫", "🦊"]})
    assert {random_text(grammar, random.Random(seed)) for seed in range(12)} == {'"猫"', '"🦊"'}


@pytest.mark.parametrize("text", ['[{"colour": "green", "size": 42}, {"colour": "red"}]', "[]"])
def test_forced_tokens_keep_the_tokenizers_spelling(forced, tokenizer, text):
    expected = tokenizer.encode(text, add_special_tokens=False)
    for _ in range(2):  # The second time, the lexer is warm.
        matcher, tokens, num_forced = forced.json_schema(RECORDS).matcher(), [], 0
        while not matcher.is_finished():
            announced = matcher.forced_tokens()
            if announced:
                assert allowed(matcher) == {announced[0]}
                assert matcher.accept_forced() == announced
                tokens, num_forced = tokens + announced, num_forced + len(announced)
            else:
                assert expected[len(tokens)] in allowed(matcher) and matcher.accept(expected[len(tokens)])
                tokens.append(expected[len(tokens)])
        assert tokens == expected
        assert num_forced >= (6 if len(text) > 2 else 0)


def test_bytes_that_a_longer_token_could_take_in_are_not_forced(forced):
    assert forced.regex("The (cat|dog)").matcher().forced_tokens() == tokens_of(forced.vocabulary, "The")
    assert admits(forced.regex("walk(ing)?"), "walking")


def test_rollback_and_fork_agree_with_a_fresh_matcher(forced):
    grammar, rng = forced.json_schema(RECORDS), random.Random(0)
    matcher, tokens = grammar.matcher(), []
    for _ in range(80):
        if tokens and (matcher.is_finished() or rng.random() < 0.15):
            count = rng.randint(1, min(4, len(tokens)))
            matcher.rollback(count)
            del tokens[-count:]
        else:
            parent, before = matcher, allowed(matcher)
            matcher = parent.fork()
            tokens.append(rng.choice(sorted(before)))
            assert matcher.accept(tokens[-1])
            tokens += matcher.accept_forced()
            assert allowed(parent) == before
        fresh = grammar.matcher()
        assert all(map(fresh.accept, tokens))
        assert (allowed(matcher), matcher.is_finished()) == (allowed(fresh), fresh.is_finished())
    with pytest.raises(ValueError, match="cannot roll back"):
        matcher.rollback(len(tokens) + 1)


def test_random_outputs_are_valid(forced):
    grammar, rng = forced.json_schema(RECORDS), random.Random(1)
    for _ in range(10):
        text = random_text(grammar, rng)
        assert grammar.check(text) and len(json.loads(text)) <= 3


def test_rows_may_be_tensors_strided_or_wider(forced):
    matcher, words = forced.regex("[ab]+").matcher(), forced.vocabulary.num_words
    plain = np.empty(words, dtype=np.int32)
    matcher.fill_mask(plain)
    for row in (torch.full((words,), -1, dtype=torch.int32), np.full(2 * words + 6, -1, dtype=np.int32)[::2]):
        matcher.fill_mask(row)
        assert np.array_equal(row[:words], plain) and not row[words:].any()
    for row in (plain[1:], plain.astype(np.int64), plain.tolist()):
        with pytest.raises(ValueError, match="a mask must be"):
            matcher.fill_mask(row)


@pytest.mark.parametrize("extra_words", [0, 3])
def test_a_batch_of_all_back_ends_fills_only_its_rows(compiler_for, extra_words):
    grammars = [compiler_for(name).regex(r"\d+") for name in ("llguidance", "xgrammar", "outlines", "llguidance")]
    matchers, rows = [after(grammar, "1" * index) for index, grammar in enumerate(grammars)], [4, 0, 2, 1]
    assert matchers[3].accept(2)
    vocabulary = grammars[0].vocabulary
    masks = np.full((5, vocabulary.num_words + extra_words), -1, dtype=np.int32)
    assert MaskFiller(2).fill(matchers, masks, rows) == {}
    assert [set(vocabulary.tokens_in(masks[row])) for row in rows] == list(map(allowed, matchers))
    assert (masks[3] == -1).all()


def test_a_busy_grammar_spreads_its_matchers_over_several_locks(marked_vocabulary, monkeypatch):
    monkeypatch.setattr(program, "_NUM_ORIGINALS", 2)
    compiler = GrammarCompiler(marked_vocabulary)
    matchers = [compiler.json_schema({"type": "object"}).matcher() for _ in range(16)]
    keys = {matcher.lock_key for matcher in matchers}
    assert len(keys) == 2 and matchers[0].fork().lock_key == matchers[0].lock_key
    assert compiler.json_schema(RECORDS).matcher().lock_key not in {*keys, None}


def test_a_matcher_out_of_budget_fails_alone(marked_vocabulary, monkeypatch):
    monkeypatch.setattr(program, "_LIMITS", program.LLParserLimits(max_lexer_states=60))
    grammar = GrammarCompiler(marked_vocabulary, backend="llguidance").regex("[01]2|3[a-z ]*e[a-z ]{14}")
    heavy, light = after(grammar, "3"), after(grammar, "0")
    masks = np.full((2, marked_vocabulary.num_words), -1, dtype=np.int32)
    failures = MaskFiller(1).fill([heavy, light], masks, [0, 1])
    assert list(failures) == [0] and isinstance(failures[0], GrammarLimitError)
    assert not masks[0].any()
    assert marked_vocabulary.tokens_in(masks[1]) == tokens_of(marked_vocabulary, "2")
    with pytest.raises(GrammarLimitError):
        heavy.is_finished()
    assert admits(grammar, "12")
