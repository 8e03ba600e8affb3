"""What is refused, and how the error points at it."""

import pytest

from structgen_grammars import (
    GrammarLimitError,
    InvalidSchemaError,
    UnsatisfiableSchemaError,
    UnsupportedSchemaError,
    check_schema,
)
from tests.grammars.schema.texts import LOOSE, array_of, dumps, object_of, takes

INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "error", "pointer", "keyword"),
    [
        ({"type": "strng"}, InvalidSchemaError, "#/type", "type"),
        ({"properties": {"a/b": {"minLength": -1}}}, InvalidSchemaError, "#/properties/a~1b/minLength", "minLength"),
        ({"properties": {"a": {"required": True}}}, InvalidSchemaError, "#/properties/a/required", "required"),
        ({"items": [{"pattern": "([a-z"}]}, InvalidSchemaError, "#/items/0/pattern", "pattern"),
        ({"properties": {"a": "string"}}, InvalidSchemaError, "#/properties/a", None),
        ({"multipleOf": 0}, InvalidSchemaError, "#/multipleOf", "multipleOf"),
        ({"anyOf": []}, InvalidSchemaError, "#/anyOf", "anyOf"),
        ({"$ref": "#"}, InvalidSchemaError, "#/$ref", "$ref"),
        ({"$ref": "#/$defs/gone"}, InvalidSchemaError, "#/$ref", "$ref"),
        ("[1", InvalidSchemaError, "#", None),
        ({"$ref": "other.json"}, UnsupportedSchemaError, "#/$ref", "$ref"),
        ({"not": {"pattern": r"(a)\1"}}, UnsupportedSchemaError, "#/not/pattern", "pattern"),
        (
            {"patternProperties": {"(?>a)": {}}},
            UnsupportedSchemaError,
            "#/patternProperties/(?>a)",
            "patternProperties",
        ),
        ({"type": "array", "not": {"uniqueItems": True}}, UnsupportedSchemaError, "#", "uniqueItems"),
        (False, UnsatisfiableSchemaError, "#", None),
        ({"enum": []}, UnsatisfiableSchemaError, "#/enum", "enum"),
        ({"type": "string", "enum": [1]}, UnsatisfiableSchemaError, "#/enum", "enum"),
        (object_of({"a": {**INTEGER, "minimum": 5, "maximum": 4}}), UnsatisfiableSchemaError, "#/properties/a", None),
        ({"type": "string", "pattern": "^(ab)*$", "minLength": 3, "maxLength": 3}, UnsatisfiableSchemaError, "#", None),
        (object_of({"a": {"$ref": "#"}}), UnsatisfiableSchemaError, "#", "required"),
        (object_of({}, required=["a"], additionalProperties=False), UnsatisfiableSchemaError, "#", "required"),
        (array_of({"type": "boolean"}, uniqueItems=True, minItems=3), UnsatisfiableSchemaError, "#", "uniqueItems"),
        ({"oneOf": [INTEGER, INTEGER]}, UnsatisfiableSchemaError, "#/oneOf", "oneOf"),
    ],
)
def test_a_refusal_names_its_place(by_byte, schema, error, pointer, keyword):
    with pytest.raises(error) as caught:
        by_byte.json_schema(schema)
    assert (caught.value.pointer, caught.value.keyword) == (pointer, keyword)


def nested(depth, wrap):
    schema = INTEGER
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def chain(length, link):
    steps = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**steps, str(length): INTEGER}}


def exploding(count):
    return {"allOf": [{"oneOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(count)]}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        ('{"items": ' * 1000 + "{}" + "}" * 1000, "MAX_NESTING"),
        (nested(150, array_of), "MAX_NESTING"),
        (chain(1000, lambda inner: object_of({"a": inner})), "MAX_NESTING"),
        (chain(1000, array_of), "MAX_RULE_DEPTH"),
        (chain(40, lambda inner: object_of({"a": inner, "b": inner})), "MAX_SHORTEST_CHARS"),
        (array_of({"const": 1}, minItems=30_000), "MAX_FORCED_VALUES"),
        ({"enum": [{"a": n} for n in range(20_000)]}, "MAX_SUBSCHEMAS"),
        ({"multipleOf": 1e-300}, "MAX_NUMBER_DIGITS"),
        (exploding(30), "MAX_ALTERNATIVES"),
        ({"minItems": 10**6}, "MAX_MIN_COUNT"),
        ({"pattern": "a{99999999999999999999}"}, "MAX_MIN_COUNT"),
        ({"pattern": "(" * 200 + ")" * 200}, "MAX_NESTING"),
    ],
    ids=lambda value: value if str(value).startswith("MAX") else "",
)
def test_a_hostile_size_names_its_limit(by_byte, schema, limit):
    with pytest.raises(GrammarLimitError, match=limit):
        by_byte.json_schema(schema)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "maxLength": 50_000}, "abc", 1),
        (array_of(INTEGER, maxItems=10**6), [1, 2], ["a"]),
        (nested(25, lambda inner: {"anyOf": [inner, {"type": "null"}]}), 1, "a"),
        (nested(90, lambda inner: object_of({"a": inner}, required=[])), {"a": {}}, {"a": 1}),
        ({"enum": [f"v{n}" for n in range(20_000)]}, "v19999", "v20000"),
        ({"oneOf": [{"const": n} for n in range(2_000)]}, 1999, 2000),
        ({"oneOf": [object_of({"tag": {"const": n}}) for n in range(600)]}, {"tag": 599}, {"tag": 600}),
        (
            {"properties": {f"k{n}": INTEGER for n in range(1_500)}, "maxProperties": 1},
            {"k1499": 1},
            {"k0": 1, "k1": 1},
        ),
        ({"enum": ["x" * 60, "xy"], "pattern": "(x+x+)+y|^xy"}, "xy", "x" * 60),
    ],
    ids=lambda _: "",
)
def test_a_large_schema_compiles(by_byte, schema, valid, invalid):
    grammar = by_byte.json_schema(schema, **{**LOOSE, "key_order": "schema"})
    assert takes(grammar, dumps(valid))
    assert not takes(grammar, dumps(invalid))


def test_many_keys_that_depend_on_few_schemas_are_exact(by_byte):
    needs = {f"{kind}{n}": {"properties": {"kind": {"const": kind}}} for kind in "abc" for n in range(6)}
    grammar = by_byte.json_schema({"dependentSchemas": needs}, **LOOSE)
    valid = [{"kind": "z"}, {"a0": 1, "a5": 1, "kind": "a"}, {"a0": 1, "b3": 1}, 7]
    invalid = [{"a5": 1, "kind": "b"}, {"a0": 1, "c2": 1, "kind": "a"}]
    assert [value for value in valid + invalid if takes(grammar, dumps(value))] == valid


def test_a_union_told_apart_by_an_optional_tag_is_narrowed_to_the_tagged(by_byte):
    def branch(tag):
        options = {"properties": {f"{tag}{n}": INTEGER for n in range(20)}, "additionalProperties": False}
        return {"properties": {"tag": {"const": tag}, "now": options, "later": {"additionalProperties": options}}}

    grammar = by_byte.json_schema({"type": "object", "oneOf": list(map(branch, "abcdefgh"))}, **LOOSE)
    assert takes(grammar, dumps({"now": {"c1": 1}, "tag": "c"}))
    assert not takes(grammar, dumps({"now": {"c1": 1}, "tag": "d"}))
    assert not takes(grammar, "{}")


def test_a_union_with_too_many_overlaps_is_narrowed_and_says_so(by_byte):
    branches = [object_of({f"{tag}{n}": INTEGER for n in range(4)}) for tag in "abcdefg"]
    grammar = by_byte.json_schema({"oneOf": branches}, **LOOSE)
    first, second = (dict.fromkeys(branch["required"], 1) for branch in branches[:2])
    assert takes(grammar, dumps(first)) and takes(grammar, dumps(second))
    assert not takes(grammar, dumps(first | second))
    assert "some valid values never are" in check_schema({"oneOf": branches}).warnings[0].message
