"""The budget matcher under stand-in models."""

import json
import random

import pytest

from structgen_grammars import Constraint, GrammarError, MaskFiller
from structgen_grammars.matching.budget import BudgetTooSmallError
from tests.grammars.matching.budget.drawing import RandomModel, ScriptedModel, allows, least_budget, write
from tests.grammars.schema import random_schemas

SOURCE = 'Zoë said "never"\nin 東京 😀, near Llanfairpwllgwyngyll: ref AB-1234.'
LOOSE = {"whitespace": "flexible", "key_order": "any", "extra_keys": True}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def unique(items, count):
    return {"type": "array", "items": items, "uniqueItems": True, "minItems": count}


TEXT, QUOTE = {"type": "string"}, {"type": "string", "x-verbatim": True}
PERSON = record(name=TEXT, age={"type": "integer", "minimum": 18}, tags={"type": "array", "items": TEXT})
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]}
CALL = {"type": "tag", "begin": "[CALL]f(", "content": {"type": "json_schema", "json_schema": PERSON}, "end": ")"}
TAG = {"format": {"type": "triggered_tags", "triggers": ["[CALL]"], "tags": [CALL]}}


def schema(value, **options):
    return Constraint("json_schema", json.dumps(value), **options)


# Each constraint with its fewest bytes, and an output that is not the shortest.
CASES = {
    "record": (schema(PERSON), 35, '{"name": "Zoë \\"Z\\" \\ud83d\\ude00\\u00e9 😀", "age": 104, "tags": ["a", "b"]}'),
    "compact": (schema(PERSON, whitespace="compact"), 30, '{"name":"Al","age":19,"tags":["x"]}'),
    "loose": (schema(PERSON, **LOOSE), 30, '{ "tags" : [ ],\n"x": {"y": 1}, "age": 20.0, "name": "" }'),
    "anything": (schema({}), 1, '[{"a": [1.5e3, null], "b": {}}, true]'),
    "recursion": (schema(TREE), 12, '{"kids": [{"kids": [{"kids": []}]}, {"kids": []}]}'),
    "numbers": (
        schema(record(a={"type": "number", "exclusiveMaximum": -0.25}, b={"type": "integer", "multipleOf": 7})),
        17,
        '{"a": -0.251, "b": -1001}',
    ),
    "format": (schema({"type": "string", "format": "date-time"}), 22, '"2024-02-29T23:59:59.5+01:00"'),
    "pattern": (schema({"type": "string", "pattern": "é[0-9]{2}$", "minLength": 5}), 8, '"x\\n ééé42"'),
    "union": (
        schema({"anyOf": [record(k={"const": 1}, long=TEXT), record(k={"const": 2})]}),
        8,
        '{"k": 1, "long": "ab"}',
    ),
    "counted keys": (
        schema(
            {"type": "object", "patternProperties": {"^k": TEXT}, "additionalProperties": False, "minProperties": 2}
        ),
        19,
        '{"kb": "", "k": "", "ka": "z"}',
    ),
    "unique strings": (schema(unique(TEXT, 3)), 14, '["a", "", "b", "ab"]'),
    "unique records": (
        schema(unique(record(a={"type": "boolean"}, b={"enum": [1, 2]}), 3)),
        64,
        '[{"a": true, "b": 1}, {"a": true, "b": 2}, {"a": false, "b": 2}, {"a": false, "b": 1}]',
    ),
    "unique objects": (schema(unique({"type": "object"}, 1)), 4, '[{}, {"": 0}, {"": 1}]'),
    "contains": (schema({"type": "array", "contains": {"const": 7}, "minContains": 2}), 6, "[1, 7, [], 7]"),
    "verbatim": (
        schema(record(a=QUOTE, b=QUOTE | {"pattern": "^[A-Z]+-[0-9]+$"})),
        26,
        '{"a": "said \\"never\\"\\nin 東京 😀, near Llanfairpwllgwyngyll", "b": "AB-1234"}',
    ),
    "reasoning": (schema(record(a=TEXT), after="</think>"), 17, 'Hm </th é {"</think>\n{"a": "b"}'),
    "regex": (Constraint("regex", r"(\w+\s?)+[α-ω]{2}\d{3}"), 8, "one two three ωα123"),
    "choice": (Constraint("choice", '["no", "not at all", "yes indeed"]'), 2, "not at all"),
    "ebnf": (Constraint("ebnf", 'root ::= root "+" term | term\nterm ::= [0-9]+ | "(" root ")"'), 1, "((1+22)+(3))+4"),
    "tag": (Constraint("structural_tag", json.dumps(TAG)), 0, 'So é [CALL]f({"name": "A", "age": 18, "tags": []}) ok'),
}


def text_of(grammar, output):
    return b"".join(map(grammar.vocabulary.token_bytes, output.tokens)).decode()


def check_random_outputs(grammar, model, slacks):
    least = least_budget(grammar, SOURCE)
    for number, slack in enumerate(slacks):
        output = write(grammar.budget_matcher(least + slack, SOURCE), model, jump_forward=number % 2 == 0)
        assert len(output.tokens) <= least + slack
        assert grammar.check(text_of(grammar, output), SOURCE), text_of(grammar, output)


@pytest.mark.parametrize("name", CASES)
def test_random_outputs_are_valid_and_in_time(compiler, model, name):
    check_random_outputs(compiler.compile(CASES[name][0]), model, (0, 1, 4, 12))


@pytest.mark.parametrize("name", CASES)
def test_the_least_budget_is_the_shortest_output(byte_compiler, name):
    constraint, fewest, _ = CASES[name]
    assert least_budget(byte_compiler.compile(constraint), SOURCE) == fewest


@pytest.mark.parametrize("name", CASES)
def test_an_output_that_just_fits_is_left_alone(byte_compiler, byte_model, name):
    constraint, _, text = CASES[name]
    grammar, tokens = byte_compiler.compile(constraint), list(text.encode())
    exact = write(grammar.budget_matcher(len(tokens), SOURCE), ScriptedModel(tokens, byte_model))
    assert text_of(grammar, exact) == text
    assert exact.steered == (name in ("regex", "ebnf", "tag"))  # Only the limit kept these from going on.
    cut = write(grammar.budget_matcher(len(tokens) - 1, SOURCE), ScriptedModel(tokens, byte_model))
    assert cut.steered
    assert grammar.check(text_of(grammar, cut), SOURCE)


@pytest.mark.parametrize("options", [{}, LOOSE])
def test_random_schemas(byte_compiler, options):
    rng, num_compiled = random.Random(1), 0
    model = RandomModel(byte_compiler.vocabulary, rng)
    for _ in range(40):
        try:
            grammar = byte_compiler.json_schema(random_schemas.schema(rng), **options)
        except GrammarError:
            continue
        num_compiled += 1
        check_random_outputs(grammar, model, (0, 25))
    assert num_compiled > 25


def test_steering_begins_at_the_last_moment(compiler, model):
    grammar, encode = compiler.json_schema(record(story=TEXT, done={"const": True})), compiler.vocabulary.encode
    wanted = encode(b'{"story": "one two three four five six seven", "done": true}')
    output = write(grammar.budget_matcher(len(wanted) - 2), ScriptedModel(wanted, model))
    assert json.loads(text_of(grammar, output)) == {"story": "one two three four five", "done": True}
    assert output.steered


def test_a_marker_costs_one_token(compiler):
    assert least_budget(compiler.compile(schema({"const": 1}, after="</think>"))) == 2


def test_a_small_budget_is_refused_with_the_need(byte_compiler):
    with pytest.raises(BudgetTooSmallError, match="needs 35 tokens, but the limit is 34"):
        byte_compiler.json_schema(PERSON).budget_matcher(34)


def test_accept_refuses_what_cannot_be_closed_and_forks_are_apart(byte_compiler):
    matcher = byte_compiler.json_schema(TEXT).budget_matcher(4)
    assert all(map(matcher.accept, b'"ab'))
    fork = matcher.fork()
    assert not matcher.accept(ord("c"))
    matcher.rollback(2)
    assert all(map(matcher.accept, b'\\n"'))
    assert (matcher.is_finished(), fork.is_finished()) == (True, False)
    assert fork.accept(ord('"'))


def test_a_parallel_mask_bars_the_doubted_token(byte_compiler):
    matcher = byte_compiler.json_schema(TEXT).budget_matcher(3)
    masks = byte_compiler.vocabulary.mask_of(())[None]
    assert matcher.accept(ord('"'))
    assert not matcher.vouches_for(ord("\\"))
    assert MaskFiller(1).fill([matcher], masks, [0]) == {}
    assert [allows(masks[0], byte) for byte in b'\\a"'] == [False, True, True]
