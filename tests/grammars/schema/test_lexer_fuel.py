"""Schemas that could exhaust llguidance's lexer while decoding are written another way, or refused beforehand."""

import random
import re
from fractions import Fraction

import pytest
from llguidance import LLParserLimits

from structgen_grammars import GrammarCompiler, GrammarLimitError, UnsatisfiableSchemaError, check_schema
from structgen_grammars.backends.llguidance import program
from structgen_grammars.schema.emit import number_lexemes
from tests.grammars.driving import allowed
from tests.grammars.schema.test_agreement import assert_walks_are_valid, compile_or_none
from tests.grammars.schema.texts import LOOSE, dumps, takes

GREEK = ["alpha", "beta", "gamma", "delta", "epsilon", "zeta", "theta", "kappa"]


def string(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


def multiples(*steps):
    return [{"multipleOf": step} for step in steps]


def random_rule(rng, depth):
    """A schema of multiples, and its meaning in exact arithmetic."""
    if depth == 0 or rng.random() < 0.3:
        step = rng.choice([2, 3, 4, 5, 6, 7, 10, 0.5, 1.5, 0.25])
        return {"multipleOf": step}, lambda number: number % Fraction(str(step)) == 0
    keyword = rng.choice(["not", "anyOf", "oneOf", "allOf"])
    (first, holds), (second, also) = random_rule(rng, depth - 1), random_rule(rng, depth - 1)
    if keyword == "not":
        return {"not": first}, lambda number: not holds(number)
    counts = {"anyOf": (1, 2), "oneOf": (1,), "allOf": (2,)}[keyword]
    return {keyword: [first, second]}, lambda number: holds(number) + also(number) in counts


def test_random_combinations_of_multiples(by_byte):
    rng = random.Random("multiples")
    for _ in range(20):
        rule, holds = random_rule(rng, 2)
        kind, low, high = rng.choice(["integer", "number"]), rng.randint(-30_000, 300), rng.randint(20_000, 200_000)
        schema = {"type": kind, "minimum": low, "maximum": high, **rule}
        grammar = compile_or_none(by_byte, schema, **LOOSE)
        near = (end + nudge for end in (low, high, 0) for nudge in range(-3, 4))
        drawn = (Fraction(rng.randint(low, high), rng.choice([1, 1, 2, 4, 8])) for _ in range(30))
        for number in [*near, *drawn]:
            is_valid = low <= number <= high and holds(number) and (kind == "number" or number % 1 == 0)
            text = dumps(rng.choice([int, float])(number) if number % 1 == 0 else float(number))
            assert bool(grammar and takes(grammar, text)) == is_valid, (schema, text)
        if grammar:
            assert_walks_are_valid(grammar, schema, rng, 3)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"not": {"anyOf": multiples(2, 3, 5, 7, 11, 13)}}, [1, -17, 9973], [0, 143, -91]),
        ({"multipleOf": 97 * 101 * 103}, [0, -1_009_091, 99 * 1_009_091], [97 * 101]),
        ({"multipleOf": 9973, "minimum": 10**12}, [9973 * 100_270_731], [9973, 10**12]),
        ({"anyOf": multiples(*range(101, 113))}, [101, 110 * 77], [100, 113]),
    ],
)
def test_too_many_remainders_leave_the_numbers_near_zero_and_a_warning(by_token, monkeypatch, schema, valid, invalid):
    monkeypatch.setattr(number_lexemes, "MAX_DIVISOR_STATES", 5_000)
    schema = {"type": "integer", **schema}
    grammar = by_token.json_schema(schema)
    assert [number for number in valid + invalid if takes(grammar, dumps(number))] == valid
    assert_walks_are_valid(grammar, schema, random.Random(0), 3)
    if "multipleOf" in schema:
        assert "some valid values never are" in check_schema(schema).warnings[0].message


def test_random_counted_patterns_beside_lengths(by_token):
    rng, num_compiled = random.Random("counted"), 0
    for _ in range(5):
        word, gap = rng.choice([r"\S+", r"\w+", "[a-z]{2,9}", "[^, ]+"]), rng.choice([r"\s+", " ", ", ?"])
        pattern = f"^(?:{word}{gap}){{{rng.choice([0, 2])},{rng.choice([20, 99])}}}{word}$"
        schema = string(pattern, maxLength=rng.choice([60, 500, 5000]))
        try:
            grammar = by_token.json_schema(schema)
        except (GrammarLimitError, UnsatisfiableSchemaError):
            continue
        num_compiled += 1
        for count in (1, 3, 15):
            text = (", " if "," in gap else " ").join(rng.choices(GREEK, k=count))
            is_valid = bool(re.search(pattern, text)) and len(text) <= schema["maxLength"]
            assert takes(grammar, dumps(text)) == is_valid, (schema, text)
        assert_walks_are_valid(grammar, schema, rng, 1)
    assert num_compiled >= 4


def test_known_endings_change_nothing_that_is_accepted(by_byte):
    grammar = by_byte.json_schema(string(r"^(?:\S+\s+){0,99}\S+$", minLength=3, maxLength=5000))
    valid = ["abc", "é\n\tb", "a " * 99 + "a", "a " + "b" * 4998]
    invalid = ["ab", "abc ", " abc", "a " * 100 + "a", "a " + "b" * 4999]
    assert [text for text in valid + invalid if takes(grammar, dumps(text))] == valid


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (string(r"^(\S+ ){49,99}\S+$", maxLength=4000), " ".join(GREEK * 7), " ".join(GREEK * 6)),
        (string("", maxLength=100, allOf=[{"pattern": word} for word in GREEK]), ", ".join(GREEK), "alpha beta"),
    ],
)
def test_a_simpler_part_of_the_strings_is_written(by_token, schema, valid, invalid):
    grammar = by_token.json_schema(schema)
    assert takes(grammar, dumps(valid))
    assert not takes(grammar, dumps(invalid))
    assert_walks_are_valid(grammar, schema, random.Random(0), 1)


def test_what_has_no_simpler_part_is_refused_at_its_place(by_byte):
    with pytest.raises(GrammarLimitError, match="MAX_TRIAL_FUEL") as caught:
        by_byte.json_schema({"properties": {"essay": string(r"^(\S+ ){49,99}\S+$", maxLength=400)}})
    assert caught.value.pointer == "#/properties/essay"


def test_a_long_output_outlasts_several_lexers(byte_vocabulary, monkeypatch):
    monkeypatch.setattr(program, "_LIMITS", LLParserLimits(max_lexer_states=1_500, verbose_errors=False))
    grammar = GrammarCompiler(byte_vocabulary).json_schema({"type": "string", "maxLength": 900})
    matcher, lexers = grammar.matcher(), []
    for byte in dumps("a" * 400).encode():
        assert byte in allowed(matcher) and matcher.accept(byte)
        lexers.append(matcher.lock_key)
    assert matcher.is_complete()
    assert len(set(lexers)) > 2
