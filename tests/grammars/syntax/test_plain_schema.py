"""JSON schemas where xgrammar or outlines is forced."""

import itertools
import json
import random

import pytest

from structgen_grammars import GrammarCompiler, InvalidSchemaError, UnsatisfiableSchemaError, UnsupportedSchemaError
from tests.grammars.driving import admits, random_text


@pytest.fixture(params=["xgrammar", "outlines"])
def forced(request, byte_vocabulary):
    return GrammarCompiler(byte_vocabulary, backend=request.param)


@pytest.mark.parametrize(("low", "high"), [(0, 0), (7, 1203), (-120, -8), (-1.5, 100.5), (190, 209)])
def test_integer_bounds_are_exact(forced, low, high):
    grammar = forced.json_schema({"type": "integer", "minimum": low, "maximum": high})
    for number in range(-130, 1300):
        matcher = grammar.matcher()
        assert (all(map(matcher.accept, str(number).encode())) and matcher.is_complete()) == (low <= number <= high)


def test_optional_keys_may_be_left_out_in_any_combination(forced):
    for required in ([], ["b"], ["a", "c"]):
        grammar = forced.json_schema(
            {"type": "object", "properties": {k: {"const": 1} for k in "abc"}, "required": required}
        )
        for keys in (keys for size in range(4) for keys in itertools.permutations("abc", size)):
            fits = set(required) <= set(keys) and list(keys) == sorted(keys)
            assert admits(grammar, json.dumps(dict.fromkeys(keys, 1))) == fits


@pytest.mark.parametrize("whitespace", ["standard", "compact", "flexible"])
def test_random_outputs_are_valid(forced, whitespace):
    item = {"anyOf": [{"type": ["string", "null"], "minLength": 1, "maxLength": 3}, {"$ref": "#/$defs/flag"}]}
    properties = {"n": {"type": "number"}, "e": {"type": "string", "enum": ["x", 1]}}
    properties["list"] = {"type": "array", "items": item, "minItems": 1, "maxItems": 2}
    schema = {"type": "object", "properties": properties, "$defs": {"flag": {"type": "boolean"}}}
    grammar, rng = forced.json_schema(schema, whitespace=whitespace), random.Random(0)
    assert all(grammar.check(random_text(grammar, rng, 1000)) for _ in range(15))


def test_references_are_followed_as_under_the_default_back_end(forced):
    items = {"anyOf": [{"$ref": "#/$defs/a~1b%20c/anyOf/1"}, {"$ref": "#/$defs/inner/$defs/link"}]}
    inner = {"$id": "inner", "$defs": {"link": {"$ref": "#/$defs/own"}, "own": {"const": 3}}}
    definitions = {"a/b c": {"anyOf": [{"const": 1}, {"const": 2}]}, "inner": inner, "own": {"const": 4}}
    grammar = forced.json_schema({"type": "array", "items": items, "$defs": definitions})
    assert [number for number in range(5) if admits(grammar, f"[{number}]")] == [2, 3]


def test_an_escaped_surrogate_pair_is_one_character(forced):
    grammar = forced.json_schema({"type": "string", "maxLength": 1})
    assert admits(grammar, r'"\ud83e\uDD8A"') and not admits(grammar, r'"\u0041\u0041"')


@pytest.mark.parametrize(
    ("schema", "kind", "pointer"),
    [
        ({"type": "array", "items": {"type": "null"}, "uniqueItems": True}, UnsupportedSchemaError, "#/uniqueItems"),
        ({"type": "array", "items": {"not": {"type": "null"}}}, UnsupportedSchemaError, "#/items/not"),
        ({"type": "number", "minimum": 0}, UnsupportedSchemaError, "#/minimum"),
        ({"enum": ["a", "ab"], "maxLength": 1}, UnsupportedSchemaError, "#/maxLength"),
        ({"type": "object"}, UnsupportedSchemaError, "#/additionalProperties"),
        ({"type": "strng"}, InvalidSchemaError, "#/type"),
        ({"type": "integer", "minimum": 5, "maximum": 4}, UnsatisfiableSchemaError, "#"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 0}, UnsatisfiableSchemaError, "#"),
        ({"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 1}, UnsatisfiableSchemaError, "#"),
    ],
)
def test_what_cannot_be_enforced_is_refused(forced, schema, kind, pointer):
    with pytest.raises(kind) as caught:
        forced.json_schema(schema)
    assert caught.value.pointer.startswith(pointer)
