"""In any key order, a required key can be put off only so long."""

import pytest

from structgen_grammars.schema.limits import MAX_EARLY_EXTRAS
from tests.grammars.driving import after, allowed
from tests.grammars.schema.texts import LOOSE, dumps, takes

INTEGER = {"type": "integer"}


def extras(count, start=0):
    return {f"x{number}": 0 for number in range(start, start + count)}


@pytest.fixture(params=[(3, {}), (3, {"minProperties": 4, "maxProperties": 200}), (70, {})], ids=str)
def grammar(request, by_byte):
    """With 70 names, the grammar counts the required keys and the guard keeps them apart."""
    num_optional, keywords = request.param
    names = ["a", "b", *(f"o{number}" for number in range(num_optional))]
    schema = {"type": "object", "properties": dict.fromkeys(names, INTEGER), "required": ["a", "b"], **keywords}
    return by_byte.json_schema(schema, **LOOSE)


def test_only_extras_before_the_last_required_key_are_counted(grammar):
    half = extras(10) | {"a": 1, "o0": 1}
    assert takes(grammar, dumps(half | extras(MAX_EARLY_EXTRAS - 10, 10) | {"o1": 1, "b": 1} | extras(60, 100)))
    assert not takes(grammar, dumps(half | extras(MAX_EARLY_EXTRAS - 9, 10) | {"b": 1}))


def test_at_the_bound_the_named_keys_are_left(grammar):
    matcher = after(grammar, dumps(extras(MAX_EARLY_EXTRAS))[:-1] + ', "')
    assert allowed(matcher) == set(b"abo")


def test_a_budget_still_finds_its_ending_at_the_bound(grammar):
    begun = dumps(extras(MAX_EARLY_EXTRAS) | {"a": 1})[:-1].encode()
    matcher = grammar.budget_matcher(len(begun) + 20)
    assert all(map(matcher.accept, begun + b',"o'))
    text = begun + b',"o'
    while not matcher.is_complete():
        text += bytes([next(filter(matcher.accept, sorted(allowed(matcher), reverse=True)))])
    assert grammar.check(text.decode())
