"""Keywords, drafts and options, beyond what the files of cases hold."""

import datetime
import decimal
import enum
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from tests.grammars.driving import after
from tests.grammars.schema.texts import LOOSE, array_of, dumps, object_of, takes

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_2019 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
MANY = [f"k{number}" for number in range(90)]
STRICT_TREE = {
    **DRAFT_2019,
    "$id": "urn:strict",
    "$recursiveAnchor": True,
    "$ref": "urn:tree",
    "unevaluatedProperties": False,
    "$defs": {"tree": {"$id": "urn:tree", "$recursiveAnchor": True, "properties": {"in": {"$recursiveRef": "#"}}}},
}

CASES = {  # A schema, valid instances and invalid ones
    "draft 4 has no const": ({**DRAFT_4, "const": 1}, [2], []),
    "draft 7 ignores what is beside $ref": (
        {**DRAFT_7, "definitions": {"n": INTEGER}, "properties": {"a": {"$ref": "#/definitions/n", "maximum": 1}}},
        [{"a": 5}],
        [{"a": "x"}],
    ),
    "old tuples": ({"items": [INTEGER], "additionalItems": STRING}, [[1, "a"], []], [[1, 2], ["a"]]),
    "old dependencies": (
        {"dependencies": {"a": ["b"], "c": {"required": ["d"]}}},
        [{"a": 1, "b": 1}, {"c": 1, "d": 1}, {"b": 1}],
        [{"a": 1}, {"c": 1}],
    ),
    "old exclusive bound": ({"maximum": 3, "exclusiveMaximum": True}, [2.9], [3]),
    "old anchor": ({**DRAFT_4, "items": {"$ref": "#n"}, "definitions": {"n": {"id": "#n", **INTEGER}}}, [[1]], [["a"]]),
    "recursive reference": (STRICT_TREE, [{"in": {"in": {}}}], [{"in": {"out": 1}}]),
    "lenient pattern": ({"pattern": r"^[\w-.]+\_x{y}$"}, ["a-._x{y}"], ["a_xx"]),
    "word boundary is ASCII": ({"pattern": r"\bb"}, ["éb", "a b"], ["ab"]),
    "escaped angle brackets": ({"pattern": r"\<a\>"}, ["<a>"], ["a"]),
    "several unanchored patterns": (
        {"oneOf": [{"pattern": word} for word in ("customer", "maker", "operator", "admin", "designer")], **STRING},
        ["maker", "an admin"],
        ["makeradmin", "x"],
    ),
    "idle keywords": ({"then": {"$ref": "#/gone"}, "minContains": -1}, [[]], []),
    "repeated names": ({"required": ["a", "a"], "dependencies": {"a": ["b", "b"]}}, [{"a": 1, "b": 1}], [{"a": 1}]),
    "spellings that only ECMA-262 has": ({"pattern": "^(?=a)?[^]$"}, ["\n", "a"], [""]),
    "password rules": ({"pattern": r"^(?=.*\d)(?=.*[A-Z]).{4,}$"}, ["aB3d"], ["abcd", "aB3", "ab3d"]),
    "nowhere": ({"pattern": "^((?!no).)*$"}, ["", "n o"], ["a no", "no"]),
    "anchor in a repeat": ({"pattern": r"^(\d+(\.|$)){3}$"}, ["1.2.3", "1.2.3."], ["1.2", "1.2.3.4"]),
    "format with pattern": ({"format": "email", "pattern": "org$", "maxLength": 9}, ["a@b.org"], ["a@b.com", "org"]),
    "listed values meet a format": (
        {"format": "date", "enum": ["2023-02-28", "2023-02-29"]},
        ["2023-02-28"],
        ["2023-02-29"],
    ),
    "unknown format": ({"format": "colour"}, ["any"], []),
    "prime step": ({"multipleOf": 97}, [0, -194, 97 * 10**12], [96, 97.5]),
    "seconds of a day": ({"multipleOf": 86400}, [86400 * 19_000], [43200, 86401]),
    "large step in a range": ({"multipleOf": 0.123456789, "minimum": 0, "maximum": 9}, [0.246913578], [0.246913579]),
    "not an integer": ({"type": "number", "not": INTEGER}, [3.141592653589793, 0.5], [3, 3.0]),
    "huge bounds": ({"minimum": 1e30, "maximum": 1.5e308}, [1e31, 1.5e308, 2 * 10**30], [1e29, 1.6e308]),
    "contains in a long array": ({"contains": {"const": 1}, "maxItems": 5000}, [[0] * 30 + [1]], [[0], []]),
    "many required keys": (
        {"properties": dict.fromkeys(MANY, INTEGER), "required": MANY[:70], "additionalProperties": False},
        [dict.fromkeys(reversed(MANY), 1), dict.fromkeys(MANY[:70], 1)],
        [dict.fromkeys(MANY[1:], 1)],
    ),
    "one key serves two negations": (
        {"maxProperties": 1, "allOf": [{"not": {"propertyNames": {"not": {"pattern": p}}}} for p in "ab"]},
        [{"ab": 1}],
        [{"a": 1}, {}, {"a": 1, "b": 1}],
    ),
    "a branch that never ends is closed off": (
        {"properties": {"a": {"$ref": "#/$defs/loop"}}, "$defs": {"loop": object_of({"a": {"$ref": "#/$defs/loop"}})}},
        [{}],
        [{"a": {}}],
    ),
    "x-guidance is an annotation": ({"x-guidance": {"lenient": True}, "not": INTEGER}, ["a"], [1]),
}


@pytest.mark.parametrize("name", CASES)
def test_matcher_and_check_give_the_right_verdicts(by_byte, name):
    schema, valid, invalid = CASES[name]
    grammar = by_byte.json_schema(schema, **LOOSE)
    assert [value for value in valid + invalid if takes(grammar, dumps(value))] == valid
    assert [value for value in valid + invalid if grammar.check(dumps(value))] == valid


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', "1e999", "NaN", "{} {}", "", '"\\ud800"'])
def test_the_check_refuses_what_is_not_plain_json(by_byte, text):
    assert not by_byte.json_schema({"minLength": 0}).check(text)


def test_draft_4_never_gets_a_point_in_an_integer(by_byte):
    for schema in (INTEGER, {**INTEGER, "enum": [1.0]}):
        grammar = by_byte.json_schema({**DRAFT_4, **schema}, **LOOSE)
        assert takes(grammar, "1") and not takes(grammar, "1.0")


def test_whitespace_settings(by_byte):
    texts = ['{"a": [1, 2]}', '{"a":[1,2]}', ' {\n  "a" : [ 1.0 ,2 ]\n}\n']
    schema = object_of({"a": array_of(INTEGER)})
    for setting, wanted in {"standard": texts[:1], "compact": texts[1:2], "flexible": texts}.items():
        assert [text for text in texts if takes(by_byte.json_schema(schema, whitespace=setting), text)] == wanted


def test_keys_come_in_the_order_that_the_text_reaches_them(by_byte):
    base = {"$defs": {"base": object_of({"id": INTEGER})}}
    ref, own = {"allOf": [{"$ref": "#/$defs/base"}]}, object_of({"why": INTEGER, "answer": INTEGER})
    texts = ['{"id": 1, "why": 1, "answer": 1}', '{"why": 1, "answer": 1, "id": 1}', '{"answer": 1, "why": 1, "id": 1}']
    for schema, wanted in (({**base, **ref, **own}, texts[:1]), ({**base, **own, **ref}, texts[1:2])):
        assert [text for text in texts if takes(by_byte.json_schema(schema), text)] == wanted
        assert all(takes(by_byte.json_schema(schema, key_order="any"), text) for text in texts)


@pytest.mark.parametrize(
    ("more", "admitted"),
    [
        ({}, []),
        ({"additionalProperties": True}, ["x-1", "z"]),
        ({"patternProperties": {"^x-": {}}}, ["x-1"]),
        ({"required": ["z"]}, ["z"]),
        ({"minProperties": 2}, ["x-1", "z"]),
        ({"minProperties": 1}, []),
    ],
)
def test_undeclared_keys_come_only_where_the_schema_asks_for_them(by_byte, more, admitted):
    grammar = by_byte.json_schema({"properties": {"a": INTEGER}, **more})
    assert [key for key in ("x-1", "z") if takes(grammar, dumps({"a": 1, key: 1}))] == admitted


def test_narrowing_keeps_the_meaning_of_one_of(by_byte):
    grammar = by_byte.json_schema({"oneOf": [object_of({"a": INTEGER}), object_of({"a": INTEGER, "b": INTEGER})]})
    assert not takes(grammar, '{"a": 1, "b": 2}')  # It satisfies both, though the first would not write b.
    assert takes(grammar, '{"a": 1}')
    assert not takes(grammar, '{"a": 1, "b": "x"}')


def test_the_skeleton_is_forced(by_byte):
    grammar = by_byte.json_schema(object_of({"kind": {"const": "é"}, "id": {"type": "string", "pattern": r"^ID-\d$"}}))
    assert bytes(grammar.matcher().forced_tokens()).decode() == '{"kind": "é", "id": "ID-'
    assert bytes(after(grammar, '{"kind": "é", "id": "ID-1').forced_tokens()) == b'"}'


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Order(pydantic.BaseModel):
    id: uuid.UUID
    at: datetime.datetime
    price: Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)]
    tags: set[str]
    counts: dict[Colour, int]
    point: tuple[float, float]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    note: str | None = None


def test_what_pydantic_emits(by_byte):
    order = Order(
        id=uuid.UUID(int=7),
        at=datetime.datetime(2024, 2, 29, 12, tzinfo=datetime.UTC),
        price=decimal.Decimal("123.45"),
        tags={"a"},
        counts={Colour.BLUE: 1, Colour.RED: 2},
        point=(0.5, -1e-07),
        pet=Cat(kind="cat", kittens=[Cat(kind="cat")]),
    )
    grammar, text = by_byte.json_schema(Order, whitespace="compact"), order.model_dump_json()
    assert takes(grammar, text)
    for old, new in (('"cat"', '"cow"'), ('["a"]', '["a","a"]'), ('"red"', '"blue"'), ("2024", "2023")):
        assert not takes(grammar, text.replace(old, new))
