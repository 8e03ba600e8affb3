"""The work and the memory that a constraint, a source or a long output can ask for."""

import json

import pytest

from structgen_grammars import GrammarCompiler
from structgen_grammars.matching import long_text
from tests.grammars.driving import after, allowed

WORDS = "lorem ipsum, größer 東京 "


def fixed_list(items, count):
    fixed = {"type": "array", "items": items, "minItems": count, "maxItems": count}
    return {"type": "object", "properties": {"a": {"type": "boolean"}, "b": fixed}, "required": ["a", "b"]}


def test_a_long_forced_run_comes_in_parts_with_the_tokenizers_own_spelling(compiler):
    vocabulary, matcher = (
        compiler.vocabulary,
        after(compiler.json_schema(fixed_list({"const": WORDS}, 400)), '{"a": true'),
    )
    tokens = []
    while part := matcher.accept_forced():
        assert sum(len(vocabulary.token_bytes(token)) for token in part) <= long_text.WINDOW_BYTES
        tokens += part
        assert matcher.is_finished() or allowed(matcher) == set(matcher.forced_tokens()[:1])
    text = f', "b": {json.dumps([WORDS] * 400, ensure_ascii=False)}}}'.encode()
    assert matcher.is_finished()
    assert tokens == vocabulary.encode(text) == long_text.encode(vocabulary, text)


@pytest.mark.parametrize(
    "items",
    [
        {"const": WORDS * 9},
        {"type": "object", "properties": {WORDS * 9: {"const": 1}}, "required": [WORDS * 9]},
    ],
)
def test_a_huge_run_is_never_worked_out(compiler, items):
    matcher = after(compiler.json_schema(fixed_list(items, 4000)), '{"a": true')
    assert matcher.forced_tokens() == []
    assert {compiler.vocabulary.token_bytes(token)[:1] for token in allowed(matcher)} == {b","}


def test_nor_is_one_in_a_regex(compiler):
    matcher = after(compiler.regex("[ab](yz{999}){90}"), "a")
    assert (matcher.forced_tokens(), allowed(matcher)) == ([], set(compiler.vocabulary.encode(b"y")))


def test_sources_and_closers_are_kept_within_the_caches_bound(byte_vocabulary):
    compiler = GrammarCompiler(byte_vocabulary, cache_bytes=8 << 20)
    grammars = [compiler.json_schema({"type": "string", "x-verbatim": True, "title": str(i)}) for i in range(8)]
    without_sources = compiler.cached_bytes
    for grammar in grammars:
        grammar.budget_matcher(9, "word " * 1000)
    assert 2 << 20 < compiler.cached_bytes - without_sources <= 4 << 20


def test_a_source_larger_than_the_cache_is_still_loaded_once(byte_vocabulary):
    grammar = GrammarCompiler(byte_vocabulary, cache_bytes=1 << 20).json_schema({"type": "string", "x-verbatim": True})
    first, second = (grammar.matcher("word " * 5000) for _ in range(2))
    assert first.lock_key == second.lock_key


@pytest.mark.parametrize("kept", [0, 5, 128, 130, 500])
def test_the_guard_drops_old_readings_and_still_rolls_back(byte_vocabulary, kept):
    grammar = GrammarCompiler(byte_vocabulary).json_schema({"items": {"type": "string"}, "uniqueItems": True})
    text = json.dumps([str(number) for number in range(100)])
    matcher = after(grammar, text)
    assert sum(bool(readings) for readings, _ in matcher._history) < 140
    matcher.rollback(len(text) - kept)
    assert all(map(matcher.accept, text[kept:-1].encode() + b', "0'))
    assert not matcher.accept(ord('"'))
