import json

import jsonschema
import pytest

from structgen_grammars import GrammarCompiler, check_schema
from structgen_grammars.check import find_rejection, fuzz

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "born": {"type": "string", "format": "date"},
        "tags": {"type": "array", "items": {"enum": ["a", "猫"]}},
        "age": {"type": "integer", "minimum": 18, "maximum": 99},
    },
    "required": ["name"],
    "additionalProperties": False,
}
TREE = {
    "type": "object",
    "properties": {"value": {"type": "number"}, "children": {"type": "array", "items": {"$ref": "#"}}},
    "required": ["children"],
}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
SCHEMAS = [
    PERSON,
    TREE,
    {},
    {"type": "null"},
    {"type": "string", "pattern": "needle-[0-9]{3}"},
    {"type": "string", "minLength": 300},
    {"type": "array", "items": {"type": "integer", "multipleOf": 7, "minimum": 500}, "minItems": 20},
    {"type": "object", "patternProperties": {"^k_": {"type": "boolean"}}, "additionalProperties": False},
]


@pytest.mark.parametrize("whitespace", ["standard", "compact", "flexible"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_the_example_is_valid(schema, whitespace):
    report = check_schema(schema, whitespace=whitespace)
    assert (report.ok, report.warnings) == (True, [])
    jsonschema.validate(json.loads(report.example), schema)


def test_the_example_shows_optional_properties_too():
    report = check_schema(PERSON).to_dict()
    assert list(report) == ["ok", "errors", "warnings", "example"]
    assert list(report["example"]) == ["name", "born", "tags", "age"]
    assert report == check_schema(PERSON).to_dict()


@pytest.mark.parametrize(
    ("schema", "kind", "pointer"),
    [
        ({"properties": {"a": {"type": "strng"}}}, "InvalidSchemaError", "#/properties/a/type"),
        ("{", "InvalidSchemaError", "#"),
        (False, "UnsatisfiableSchemaError", "#"),
    ],
)
def test_a_refusal_is_reported_and_not_raised(schema, kind, pointer):
    report = check_schema(schema).to_dict()
    assert (report["ok"], report["example"]) == (False, None)
    assert [(error["type"], error["pointer"]) for error in report["errors"]] == [(kind, pointer)]


@pytest.mark.parametrize(
    ("schema", "pointer", "words"),
    [
        ({"properties": {"a/b": {"max_length": 3}}}, "#/properties/a~1b/max_length", "did you mean 'maxLength'"),
        ({"items": {"anyOf": [{"requird": []}]}}, "#/items/anyOf/0/requird", "did you mean 'required'"),
        ({"type": "object", "city": {"type": "string"}}, "#/city", 'belongs under "properties"'),
        ({"properties": {"name": {}}, "required": ["nmae"]}, "#/required", "did you mean 'name'"),
        ({"type": "integer", "maxLength": 3}, "#/maxLength", "no effect on integer"),
        ({"type": "string", "enum": ["a", None]}, "#/enum", "null is not of type string"),
        ({"type": "string", "format": "datetime"}, "#/format", "did you mean 'date-time'"),
        ('{"properties": {"a": {}, "a": {}}}', "#/properties", "more than once"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "#/const", "not in draft 4"),
        ({"$schema": DRAFT_7, "items": {"$ref": "#", "minItems": 1}}, "#/items/minItems", "beside $ref"),
        ({"type": "array", "items": {"type": "string"}, "x-verbatim": True}, "#/x-verbatim", "no effect on array"),
        ({"nullable": True, "allOf": [{"type": "string"}]}, "#/nullable", "without 'type'"),
        ({"type": "string", "nullable": True, "enum": ["a"]}, "#/nullable", "not in the enum"),
        ({"then": {"type": "string"}}, "#/then", "without 'if'"),
        ({"prefixItems": [{}], "additionalItems": False}, "#/additionalItems", "use 'items'"),
        ({"pattern": "a\b"}, "#/pattern", "backspace"),
        ({"schema": PERSON}, "#/schema", "pass that alone"),
        ({"components": {"schemas": {"A": {"tpye": "string"}}}}, "#/components/schemas/A/tpye", "did you mean 'type'"),
    ],
)
def test_likely_mistakes_are_warned_of(schema, pointer, words):
    (warning,) = check_schema(schema).warnings
    assert warning.pointer == pointer and words in warning.message


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"maxLenght": {"const": {"tpye": 1}}}, "x-owner": "us", "examples": [{"requird": 1}]},
        {"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}, "required": ["a", "b"]}]},
        {"type": ["integer", "null"], "minimum": 1, "enum": [1, None]},
    ],
)
def test_sound_schemas_get_no_warning(schema):
    assert check_schema(schema).warnings == []


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{\n\t"name" : "\\u732b\\/\\ud83e\\udd8a",\r\n "tags":[ "\\u732B" ]}\n', None),
        ('{"name": "猫猫猫猫猫猫猫猫x"}', (1, 19, "x")),
        ('{\n  "name": "a",\n  "age": 100\n}', (3, 11, "0")),
        ("{}", (1, 2, "}")),
        ('{"name": "a"\n', (1, 13, "")),
        ('{"name": "a", "age": 2 0}', (1, 23, " ")),
    ],
)
def test_the_character_at_which_an_instance_is_rejected(text, place):
    rejection = find_rejection(check_schema(PERSON).grammar, text)
    assert (rejection and (rejection.line, rejection.column, rejection.character)) == place


def test_a_valid_instance_that_the_options_rule_out_is_marked():
    assert find_rejection(check_schema(PERSON).grammar, '{"age": 20, "name": "a"}').valid


@pytest.mark.parametrize("schema", [PERSON, SCHEMAS[4]])
def test_fuzzing_a_sound_mask_finds_nothing(schema):
    result = fuzz(check_schema(schema).grammar, 20)
    assert result.failures == [] and result.valid >= 15 and result.valid + result.unfinished == 20


@pytest.mark.parametrize("demand", [{"pattern": "^INV-[0-9]{6}$"}, {"format": "email"}, {"minLength": 100}])
@pytest.mark.parametrize("quoting", [True, "words"])
def test_a_verbatim_string_is_checked_whatever_source_it_needs(demand, quoting):
    report = check_schema({"type": "string", "x-verbatim": quoting, **demand})
    assert (report.errors, report.warnings) == ([], [])
    assert find_rejection(report.grammar, report.example) is None
    assert not find_rejection(report.grammar, '"INV-1"').valid
    assert fuzz(report.grammar, 3).valid == 3


def test_fuzzing_catches_a_mask_that_drops_a_keyword(byte_vocabulary):
    strict, loose = (GrammarCompiler(byte_vocabulary).json_schema(s) for s in (PERSON, PERSON | {"required": []}))
    strict.matcher = loose.matcher
    failures = fuzz(strict, 30).failures
    assert failures and all("name" not in json.loads(text) and "not valid" in cause for text, cause in failures)
