"""Seeded property tests: the matcher and an independent validator must agree."""

import json
import random
import re
from fractions import Fraction

import jsonschema_rs
import pytest

from benchmarks.grammars.walks import Walker, judge_for
from structgen_grammars import UnsatisfiableSchemaError, UnsupportedSchemaError
from structgen_grammars.schema.ir.formats import FORMATS
from tests.grammars.schema import random_schemas
from tests.grammars.schema.texts import LOOSE, dumps, takes


def compile_or_none(compiler, schema, **options):
    try:
        return compiler.json_schema(schema, **options)
    except UnsatisfiableSchemaError:
        return None


def assert_walks_are_valid(grammar, schema, rng, count):
    walker, judge = Walker(grammar.vocabulary, max_tokens=150), judge_for(schema)
    for _ in range(count):
        outcome, text = walker.walk(grammar.matcher(), rng)
        assert outcome == "unfinished" or (outcome == "finished" and judge(text)), (schema, outcome, text)
        assert outcome == "unfinished" or grammar.check(text.decode()), (schema, text)


@pytest.mark.parametrize("batch", range(4))
def test_random_schemas_and_instances(by_byte, batch):
    for seed in range(40 * batch, 40 * batch + 40):
        rng = random.Random(f"schema {seed}")
        schema = random_schemas.schema(rng)
        grammar, validator = compile_or_none(by_byte, schema, **LOOSE), jsonschema_rs.validator_for(schema)
        for value in (random_schemas.instance(rng) for _ in range(25)):
            assert bool(grammar and takes(grammar, dumps(value))) == validator.is_valid(value), (schema, value)
        if grammar:
            options = {"whitespace": rng.choice(["standard", "compact"]), "key_order": rng.choice(["schema", "any"])}
            assert_walks_are_valid(grammar, schema, rng, 1)
            assert_walks_are_valid(by_byte.json_schema(schema, **options), schema, rng, 2)


def test_random_bounds_and_steps(by_byte):
    rng = random.Random("numbers")

    def number():
        return rng.choice(
            [rng.randint(-12, 12), rng.randint(-2000, 2000), round(rng.uniform(-12, 12), rng.randint(1, 3))]
        )

    for _ in range(120):
        schema = {"type": rng.choice(["integer", "number", "number"])}
        schema |= {
            key: number() for key in rng.sample(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], 2)
        }
        step = rng.choice([None, None, 0.01, 0.25, 2.5, 3, 12, 100])
        schema |= {"multipleOf": step} if step else {}
        grammar, validator = compile_or_none(by_byte, schema, **LOOSE), jsonschema_rs.validator_for(schema)
        near = [round(value + nudge, 4) for value in list(schema.values())[1:] for nudge in (0, 1, -1, 0.001, -0.001)]
        multiples = [float(Fraction(str(step or 1)) * rng.randint(-50, 50)) for _ in range(5)]
        for value in (value + 0 for value in [*near, *multiples, number(), number(), 0, 1e-07]):
            assert bool(grammar and takes(grammar, dumps(value))) == validator.is_valid(value), (schema, value)
        if grammar:
            assert_walks_are_valid(grammar, schema, rng, 3)


def random_pattern(rng, depth=2):
    def part():
        kind = rng.random() if depth else 0
        if kind < 0.55:
            return rng.choice(["a", "b", " ", "[ab]", ".", "[^a]"]) + rng.choice(
                ["", "", "*", "+", "?", "{2}", "{1,2}"]
            )
        if kind < 0.7:
            return rng.choice(["^", "$", r"\b", "(?<=a)", "(?<!b)"])
        opening = rng.choice(["(", "(", "(?=", "(?!"])
        return f"{opening}{random_pattern(rng, depth - 1)})" + (
            rng.choice(["", "*", "?", "{2}"]) if opening == "(" else ""
        )

    return "|".join("".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2])))


def test_random_patterns_agree_with_python(by_byte):
    rng, num_refused = random.Random("patterns"), 0
    for _ in range(200):
        pattern = rng.choice(["", "^"]) + random_pattern(rng) + rng.choice(["", "$"])
        try:
            grammar = compile_or_none(by_byte, {"type": "string", "pattern": pattern})
        except UnsupportedSchemaError:
            num_refused += 1
            continue
        for text in ("".join(rng.choices("ab ", k=rng.randrange(5))) for _ in range(25)):
            assert bool(grammar and takes(grammar, json.dumps(text))) == bool(re.search(pattern, text)), (pattern, text)
        assert not grammar or grammar.check(json.dumps(text)) == bool(re.search(pattern, text)), (pattern, text)
    assert num_refused < 50


@pytest.mark.parametrize("name", sorted(FORMATS))
def test_what_is_written_for_a_format_or_its_negation_is_valid(by_byte, name):
    rng = random.Random(name)
    for schema in ({"type": "string", "format": name}, {"not": {"format": name, "type": "string"}}):
        assert_walks_are_valid(by_byte.json_schema(schema), schema, rng, 12)
