"""Repeated keys and items are masked before they happen, and never at the price of a dead end."""

import json
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.grammars.walks import Walker, judge_for
from structgen_grammars import Constraint, GrammarCompiler, MaskFiller
from structgen_grammars.backends.llguidance.guarded import GuardedMatcher
from tests.grammars.driving import admits, after, allowed
from tests.grammars.schema.texts import LOOSE, array_of, dumps, object_of, takes

BIT = {"enum": [0, 1]}
SHORT = {"type": "string", "pattern": "^[ab]{0,2}$"}


def unique(items, **keywords):
    return array_of(items, uniqueItems=True, **keywords)


SCARCE = {  # Schemas in which keys or items soon run out
    "short strings": unique(SHORT, minItems=7),
    "numbers": unique({"type": "number", "minimum": 0, "maximum": 2, "multipleOf": 0.5}, minItems=4),
    "more integers than bits": unique({"type": "integer", "minimum": 0, "maximum": 65}, minItems=40),
    "objects": unique(object_of({"a": BIT, "b": BIT}, additionalProperties=False), minItems=4),
    "arrays": unique(unique(BIT), minItems=3),
    "mixed": unique({"anyOf": [SHORT, {"type": ["boolean", "null"]}]}, contains={"const": "a"}, minItems=5),
    "keys": {
        "type": "object",
        "propertyNames": {"pattern": "^[ab]{0,6}$"},
        "additionalProperties": BIT,
        "minProperties": 40,
    },
    "more keys than bits": object_of(
        {f"a{n:b}".replace("0", "b"): {"const": 0} for n in range(70)}, additionalProperties=False
    ),
    "any keys": {"type": "object", "additionalProperties": BIT, "minProperties": 4},
}


@pytest.fixture(scope="module")
def by_piece():
    """Bytes, and tokens that run across the parts of JSON as few real vocabularies' do."""
    letters = [*pre_tokenizers.ByteLevel.alphabet()]
    pieces = [
        '","',
        '", "',
        '","a',
        'a","a"',
        '"a"',
        '""',
        '"",""',
        'ab"',
        'b",',
        '":0,"',
        '":0,"":',
        '{"a":0,"a"',
        '"a":0}',
    ]
    pieces += ["0,", "1,1", "0]", "],[", "[0,0]", "},{", "1}", "10", ".0", ".5,", ",1", "  ", "true,", ',"', '["a","a"']
    names = [*sorted(letters), *(piece.replace(" ", "Ġ") for piece in pieces)]
    backend = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return GrammarCompiler(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>"))


@pytest.mark.parametrize("whitespace", ["compact", "standard", "flexible"])
@pytest.mark.parametrize("name", SCARCE)
def test_walks_end_validly(by_piece, name, whitespace):
    grammar = by_piece.json_schema(SCARCE[name], whitespace=whitespace, key_order="any")
    outcome, text = Walker(grammar.vocabulary, max_tokens=5000).walk(grammar.matcher(), random.Random(name))
    assert outcome == "finished" and judge_for(SCARCE[name])(text), text


@pytest.mark.parametrize("name", SCARCE)
def test_the_mask_holds_just_what_accept_takes(by_piece, name):
    grammar = by_piece.json_schema(SCARCE[name], whitespace="compact", key_order="any")
    matcher, rng = grammar.matcher(), random.Random(name)
    likely = [token for token, text in enumerate(grammar.vocabulary.text_bytes) if len(text) > 1 or text in b'ab01",]}']
    for _ in range(40):
        options = allowed(matcher)
        if not matcher.forced_tokens():
            assert [token for token in likely if matcher.fork().accept(token) != (token in options)] == []
        if matcher.is_finished():
            break
        assert matcher.accept(rng.choice(sorted(options.intersection(likely) or options)))


def test_a_key_cannot_come_twice_however_it_is_spelt(by_token):
    schema = {"properties": {"qty": {"type": "integer"}}, "additionalProperties": {"type": "string"}}
    grammar = by_token.json_schema(schema, **LOOSE)
    assert admits(grammar, '{"qty":1,"note":"x","notes":"x"}')
    for text in ('{"qty":1,"qty":"x"}', r'{"qty":1,"\u0071ty":"x"}', '{"a":"x","a":"x"}', r'{"a":"x","\u0061":"x"}'):
        assert not admits(grammar, text) and not takes(grammar, text)
    counted = by_token.json_schema({"minProperties": 2}, **LOOSE)
    assert admits(counted, '{"a":{"a":1,"b":1},"b":2}') and not admits(counted, '{"a":1,"a":2}')


@pytest.mark.parametrize(
    "text",
    ["[1, 1.0]", "[100, 1e2]", "[0, -0]", '[{"a": 1, "b": 2}, {"b": 2,"a": 1}]', r'["a", "\u0061"]', "[[1], [ 1 ]]"],
)
def test_items_are_compared_by_value(by_token, text):
    grammar = by_token.json_schema({"uniqueItems": True}, **LOOSE)
    assert not admits(grammar, text)
    assert admits(grammar, dumps([json.loads(text)[0], True, False, "1", [True]]))


def test_only_the_unique_array_is_held_to_it(by_byte):
    grammar = by_byte.json_schema(object_of({"set": unique({"type": "string"}), "list": array_of({"type": "string"})}))
    assert takes(grammar, dumps({"set": ["a", "b"], "list": ["a", "a"]}))
    assert not takes(grammar, dumps({"set": ["a", "a"], "list": []}))


def test_forks_and_rollbacks_keep_their_own_memory(by_byte):
    matcher = after(by_byte.json_schema(unique(SHORT)), '["ab", "a')
    twin = matcher.fork()
    assert twin.accept(ord("a")) and ord("b") not in allowed(matcher)
    matcher.rollback(len('b", "a'))
    assert all(map(matcher.accept, b'a", "ab"]')) and all(map(twin.accept, b'", "a'))
    assert allowed(twin) == {ord('"')}


def test_a_batch_of_masks_is_guarded_too(by_byte):
    matcher = after(by_byte.json_schema({"type": "object"}), '{"a": 1, "a')
    masks = np.zeros((1, matcher.num_words), dtype=np.int32)
    assert MaskFiller(1).fill([matcher], masks, [0]) == {}
    assert ord('"') not in by_byte.vocabulary.tokens_in(masks[0]) and masks.any()


def test_there_is_no_guard_where_the_grammar_is_enough(by_byte):
    schema = object_of({"tags": unique({"enum": ["a", "b"]}), "n": {"type": "integer", "multipleOf": 7}})
    assert not isinstance(by_byte.json_schema(schema, key_order="any").matcher(), GuardedMatcher)


def test_the_guard_starts_after_a_reasoning_marker(by_token):
    grammar = by_token.compile(Constraint("json_schema", dumps(unique(SHORT)), after="</think>"))
    assert takes(grammar, 'maybe ["a", "a"]</think>\n["a", "b"]')
    assert not takes(grammar, 'so</think>["a", "a"]')


def test_the_guard_watches_each_span_of_a_tag_with_its_own_schema(by_token):
    def tag(name, schema):
        return {"begin": f"<call={name}>", "schema": schema, "end": "</call>"}

    structures = [tag("set", unique(SHORT)), tag("list", array_of(SHORT)), tag("map", {"type": "object"})]
    grammar = by_token.structural_tag({"type": "structural_tag", "structures": structures, "triggers": ["<call="]})
    assert admits(grammar, '["a", "a"] <call=list>["a", "a"]</call> <call=set>["a"]</call><call=set>["a", "b"]</call>')
    assert takes(grammar, '<call=map>{"<call=set>[": 1, "b": [1, 1]}</call>')
    assert not admits(grammar, '<call=list>[]</call> <call=set>["a", "a"]</call>')
    assert not admits(grammar, 'x <call=map>{"a": 1, "a": 2}</call>')
