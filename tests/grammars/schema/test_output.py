"""Output that would never end, and what tokens may hold."""

import json
import math

import pytest

from structgen_grammars.schema.limits import MAX_WHITESPACE
from tests.grammars.driving import admits, after, allowed
from tests.grammars.schema.texts import LOOSE, array_of, object_of, takes


def stubborn(grammar, preferences, limit=400):
    """What a model writes that always takes the first allowed byte of `preferences`, and otherwise ends."""
    matcher, text = grammar.matcher(), b""
    for _ in range(limit):
        options = allowed(matcher)
        byte = next((byte for byte in preferences if byte in options), None)
        if byte is None:
            assert matcher.is_complete()
            return text.decode()
        assert matcher.accept(byte)
        text += bytes([byte])
    raise AssertionError(f"no end after {text!r}")


def test_whitespace_is_bounded_in_every_gap(by_byte):
    gap = "\n" * MAX_WHITESPACE
    assert stubborn(by_byte.json_schema({"type": "object"}, **LOOSE), b"\n{}") == f"{gap}{{{gap}}}{gap}"


@pytest.mark.parametrize("preferences", [b"0.", b"9e", b"e9", b"01", b".e-9"])
@pytest.mark.parametrize("schema", [{"type": "number"}, {"type": "integer"}, {"type": "number", "exclusiveMinimum": 0}])
def test_digits_are_bounded_and_the_number_is_finite(by_byte, schema, preferences):
    grammar = by_byte.json_schema(schema, **LOOSE)
    text = stubborn(grammar, preferences + b"10.")
    assert len(text) < 60 and math.isfinite(float(text)) and grammar.check(text)


def test_rounding_cannot_carry_a_number_over_an_exclusive_bound(by_byte):
    grammar = by_byte.json_schema({"type": "number", "minimum": 0, "exclusiveMaximum": 1})
    assert json.loads(stubborn(grammar, b".90")) < 1


def test_an_integer_may_go_on_or_end(by_byte):
    assert {ord("3"), 256} <= allowed(after(by_byte.json_schema({"type": "integer"}), "12"))


STRINGS = [{}, {"maxLength": 1}, {"pattern": "^[^x]$"}]


@pytest.mark.parametrize("keywords", STRINGS)
def test_what_a_string_may_hold(by_byte, keywords):
    grammar = by_byte.json_schema({"type": "string", **keywords})
    for inside in (r"\n", r"\"", r"\ud83e\udd8a", r"\u00E9", r"\/", "🦊", "\x7f"):
        assert admits(grammar, f'"{inside}"')
    for inside in ("\t", "\n", r"\ud800", r"\udd8a", r"\x"):
        assert not admits(grammar, f'"{inside}"')
    assert allowed(after(grammar, '"')).isdisjoint({0x80, 0xC0, 0xF5, 0xFF, 256})
    matcher = after(grammar, '"')
    assert matcher.accept(0xED) and not matcher.accept(0xA0)  # That would encode a surrogate.


def test_an_escape_does_not_get_round_a_negation(by_byte):
    for schema in ({"not": {"const": "a"}}, {"not": {"pattern": "a"}}, {"pattern": "^(?!a)"}):
        assert not takes(by_byte.json_schema(schema), r'"\u0061"')


def test_no_control_token_inside_a_string(by_token):
    options = allowed(after(by_token.json_schema({"type": "string"}), '"a'))
    assert len(options) > 40_000 and not any(map(by_token.vocabulary.is_special, options))


def test_listed_values_can_be_spelt_in_byte_pieces(by_byte):
    grammar = by_byte.json_schema({"enum": ["猫", "🦊"]})
    assert admits(grammar, '"猫"') and admits(grammar, '"🦊"')


def test_one_token_may_span_several_parts(by_token):
    grammar = by_token.json_schema(array_of(object_of({"a": {"type": "string"}}), maxItems=2), whitespace="compact")
    (token,) = by_token.vocabulary.encode(b'"},')
    assert token in allowed(after(grammar, '[{"a":"x'))
    full = after(grammar, '[{"a":"x"},{"a":"y')
    before = allowed(full)
    assert token not in before and not full.accept(token) and allowed(full) == before
