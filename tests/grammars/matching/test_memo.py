"""A remembering matcher gives exactly the answers of the one that it wraps."""

import json
import random

import numpy as np
import pytest

from structgen_grammars import Constraint, GrammarCompiler
from structgen_grammars.backends.llguidance.program import LarkMatcher
from structgen_grammars.matching.memo import states
from structgen_grammars.matching.memo.matcher import MaskMemo
from structgen_grammars.matching.memo.outline import Outline
from structgen_grammars.matching.memo.sites import read_sites

SHORT = {"type": "string", "minLength": 2, "maxLength": 6}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = {
    "record": record(name=SHORT, kind={"enum": ["pub", "public house", None]}, n={"type": "integer", "maximum": 99}),
    "optional keys": {"type": "object", "properties": {'a"b': SHORT, "c": {"type": "string"}, "d": {"type": "number"}}},
    "references": record(
        rows={"type": "array", "items": {"$ref": "#/$defs/row"}, "minItems": 2, "maxItems": 3},
        note={"anyOf": [SHORT, {"type": "null"}], "default": None},
    )
    | {"$defs": {"row": record(id={"type": "string", "pattern": "^[ab]{2}c?$"}, text=SHORT)}},
    "a value decides what follows": record(
        pay={"anyOf": [record(by={"const": "a"}, x=SHORT), record(by={"maxLength": 2, "type": "string"}, y=SHORT)]},
        tags={"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True},
    ),
    "combined and counted": {
        "allOf": [
            record(a=SHORT),
            record(pair={"type": "array", "prefixItems": [SHORT, {"const": "b"}], "items": False}),
        ],
        "properties": {"some": {"type": "array", "items": SHORT, "contains": {"const": "ab"}, "maxItems": 2}},
        "patternProperties": {"^x[ab]*$": SHORT},
        "maxProperties": 3,
    },
    "a member must fail": {"type": "object", "not": {"additionalProperties": {"maxLength": 1}}, "maxProperties": 2},
    "bare string": SHORT,
}
PIECES = ['"', '",', '"}', "}", "]", ",", " ", "a", "b", "c", "ab", "the", "1", "\\", "n", "u", "d", "8", "0", "é"]


@pytest.fixture(scope="module")
def compiler(tokenizer):
    return GrammarCompiler(tokenizer)


def walk(plain, remembering, rng, favourites):
    """Draw one output, mostly from a few tokens so that states come again."""
    mask, other = np.zeros((2, plain.num_words), np.int32)
    for _ in range(40):
        if rng.random() < 0.8:
            assert remembering.accept_forced() == plain.accept_forced()
        assert (remembering.is_complete(), remembering.is_finished()) == (plain.is_complete(), plain.is_finished())
        if plain.is_finished():
            return
        plain.fill_mask(mask)
        remembering.fill_mask(other)
        assert mask.tobytes() == other.tobytes()
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        usual = [token for token in favourites if bits[token]]
        token = rng.choice(usual) if usual and rng.random() < 0.9 else int(rng.choice(np.flatnonzero(bits)))
        if rng.random() < 0.1:
            token = rng.choice(favourites)  # Allowed or not.
        if rng.random() < 0.5 and (known := remembering.accept_known(token)):
            assert plain.accept(token) and known == (plain.accept_forced(), plain.is_finished())
        else:
            assert remembering.accept(token) == plain.accept(token)
        if rng.random() < 0.02 and plain._tokens:
            remembering = remembering.fork()
            plain.rollback(1)
            remembering.rollback(1)


@pytest.mark.parametrize("name", SCHEMAS)
@pytest.mark.parametrize("options", [{}, {"whitespace": "flexible", "key_order": "any", "extra_keys": True}])
def test_answers_equal_the_real_matchers(compiler, tokenizer, monkeypatch, name, options):
    monkeypatch.setattr(states, "_MAX_STATES", 400)
    lowered = compiler.lower(Constraint("json_schema", json.dumps(SCHEMAS[name]), **options))
    grammar, memo, rng = compiler.bind(lowered), MaskMemo(compiler.vocabulary), random.Random(0)
    favourites = [token for piece in [*PIECES, "猫"] for token in tokenizer.encode(piece)]
    for _ in range(40):
        walk(grammar.matcher(), memo.wrap(lowered, grammar.matcher()), rng, favourites)


def test_a_token_is_known_once_an_output_has_gone_its_way(compiler, tokenizer):
    lowered = compiler.lower(Constraint("json_schema", json.dumps(record(size={"enum": ["small", "large"]}))))
    memo, mask = MaskMemo(compiler.vocabulary), np.zeros(compiler.vocabulary.num_words, np.int32)
    *_, first, second = (memo.wrap(lowered, compiler.bind(lowered).matcher()) for _ in range(3))
    (small,), (large,) = tokenizer.encode("small"), tokenizer.encode("large")
    assert first.accept_forced() == second.accept_forced() and second.accept_known(small) is None
    first.fill_mask(mask)
    assert first.accept(small)
    expected = first.accept_forced(), first.is_finished()
    assert second.accept_known(large) is None and second.accept_known(small) == expected and second.is_complete()


def test_new_words_in_a_known_shape_need_no_new_mask(compiler, tokenizer, monkeypatch):
    lowered = compiler.lower(Constraint("json_schema", json.dumps(record(a={"type": "string"}, b={"type": "string"}))))
    memo, mask = MaskMemo(compiler.vocabulary), np.zeros(compiler.vocabulary.num_words, np.int32)

    def spell(value):
        matcher = memo.wrap(lowered, compiler.bind(lowered).matcher())
        for token in tokenizer.encode(json.dumps(value)):
            matcher.fill_mask(mask)
            assert matcher.accept(token)
        return matcher.is_finished()

    assert spell({"a": "red house", "b": "by the sea"})
    assert spell({"a": "red house", "b": "by the sea"})
    monkeypatch.delattr(LarkMatcher, "_advance")
    assert spell({"a": "an old mill on the hill", "b": "here"})


@pytest.mark.parametrize(
    ("text", "expected", "free"),
    [
        ('{"name": "a\\n猫\\ud83e\\udd8a', '{"name": "xxxx', True),
        ('{"name": "a\\ud83e\\u', '{"name": "x\\ud83e\\u', False),
        ('{"name": "sixsix', '{"name": "xxxxxx', True),
        ('{"name": "}\\"", "kind": "pu', '{"name": _, "kind": "pu', False),
        ('{"name": "ab", "kind": null, "n": 4', '{"name": _, "kind": _, "n": 4', False),
        ('{"other": {"name": "ab", "k": [1, "c', '{"other": {"name": "ab", "k": [1, "c', False),
    ],
)
def test_outlines(compiler, text, expected, free):
    sites = read_sites(compiler.json_schema(SCHEMAS["record"]).lowered.sites)
    at_once, by_byte = Outline().after(text.encode(), sites), Outline()
    for byte in text.encode():
        by_byte = by_byte.after(bytes([byte]), sites)
    assert at_once == by_byte and (at_once.text, at_once.in_free_string) == (expected.encode(), free)


def test_forks_that_share_the_real_matcher_stay_independent(compiler):
    grammar, vocabulary = compiler.json_schema({"type": "array", "items": {"type": "integer"}}), compiler.vocabulary
    memo, row = MaskMemo(vocabulary), vocabulary.mask_of(())
    *_, root = (memo.wrap(grammar.lowered, grammar.matcher()) for _ in range(2))
    (letter,) = vocabulary.encode(b"x")
    texts = [b"[1", b"[1, 2,", b"[]", b"["]
    for matcher, text in zip([root.fork(), root.fork(), root.fork(), root], texts, strict=True):
        plain = grammar.matcher()
        for token in vocabulary.encode(text):
            assert matcher.may_accept(token) and matcher.accept(token) and plain.accept(token)
        assert not matcher.may_accept(letter)
        matcher.fill_mask(row)
        known = matcher.known_mask()
        plain.fill_mask(row)
        assert known == row.tobytes() and plain.known_mask() is None
