"""The styles that take Python's literals. What they share with the others is in test_styles.py."""

import ast
import json
import random
from itertools import product

import pytest

from benchmarks.grammars.styles import BEGIN, END, Ours, call_tag, walk
from structgen_grammars import UnsupportedSchemaError
from tests.grammars.schema.test_styles import INTEGER, STRING, array, read, record, takes

FLAG, NULL = {"type": "boolean"}, {"type": "null"}
NESTED = record(s=STRING, e={"enum": ["it's", 'a "b"']}, w=array({"type": ["boolean", "null"]}))
VALUE = {"s": "a'b\"\\\né", "e": "it's", "w": [True, False, None]}
MIXED = record(a=FLAG, b=NULL, c=NESTED)
MIXED_TEXTS = {
    "python": f"(a=True, b=None, c={VALUE!r})",
    "qwen_xml_python": "".join(
        f"<parameter={key}>\n{value!r}\n</parameter>" for key, value in zip("abc", [True, None, VALUE], strict=True)
    ),
    "gemma_python": '{a:true,b:None,c:{s:<|"|>a\'b"\\\né<|"|>,e:<|"|>it\'s<|"|>,w:[true,false,None]}}',
}


@pytest.mark.parametrize(("style", "body"), MIXED_TEXTS.items(), ids=MIXED_TEXTS)
def test_pythons_spelling_is_taken_read_back_and_ended_from_anywhere(by_byte, style, body):
    grammar, text = by_byte.structural_tag(call_tag(MIXED, style)), (BEGIN + body + END).encode()
    assert grammar.check(text.decode())
    assert read(body, MIXED, style)[::2] == ({"a": True, "b": None, "c": VALUE}, True)
    matcher = grammar.budget_matcher(1000)
    for length, byte in enumerate(text):
        assert grammar.check((text[:length] + bytes(matcher.ending())).decode()), text[:length]
        assert matcher.accept(byte)


@pytest.mark.parametrize("style", ["qwen_xml", "gemma"])
def test_the_plain_styles_keep_to_json(by_byte, style):
    assert not takes(by_byte.structural_tag(call_tag(MIXED, style)), MIXED_TEXTS[f"{style}_python"])


def test_a_word_is_a_string_where_the_schema_wants_one():
    body = "<parameter=a>None</parameter><parameter=b>True</parameter><parameter=c>['x']</parameter>"
    found = read(body, record(a=STRING, b=STRING, c=STRING), "qwen_xml_python")
    assert found.value == {"a": "None", "b": "True", "c": "['x']"}


def test_every_spelling_of_a_string_meets_the_same_keywords(by_byte):
    schema = record(a={"type": "string", "maxLength": 2, "not": {"anyOf": [{"const": "'\""}, {"pattern": "\n$"}]}})
    grammar = by_byte.structural_tag(call_tag(schema, "python"))
    for quote, other in ("'\"", "\"'"):
        ways = {"x": "x", other: other, "\\'": "'", '\\"': '"', "\n": "\n", "\\n": "\n", "\\\\": "\\"}
        for spelt in (parts for size in range(4) for parts in product(ways, repeat=size)):
            value, body = "".join(map(ways.get, spelt)), f"(a={quote}{''.join(spelt)}{quote})"
            assert read(body, schema, "python").value == {"a": value}
            assert takes(grammar, body) == (len(value) < 3 and value != "'\"" and not value.endswith("\n")), body


@pytest.mark.parametrize(
    ("inner", "fine", "repeats"),
    [
        (array({}, uniqueItems=True), "['a', \"b\", True, 1]", ["['a', \"a\"]", "[None, null]", "['\\'', \"'\"]"]),
        (array(STRING, uniqueItems=True), "['\\n', 'n']", ["['\\n', '\n']", '[\'"\', "\\""]']),
        ({"type": "object"}, "{'a': 1, \"b\": 2}", ["{'a': 1, \"a\": 2}", "1, v=2"]),
    ],
)
def test_another_spelling_is_still_a_repeat(by_byte, inner, fine, repeats):
    grammar = by_byte.structural_tag(call_tag({"properties": {"v": inner}, "additionalProperties": {}}, "python"))
    assert takes(grammar, f"(v={fine}, w=1)")
    assert not takes(grammar, f"(v={fine}, w=1, w=2)")
    assert not [text for text in repeats if takes(grammar, f"(v={text})")]


def test_inside_an_element_what_the_guard_reads_stays_json(by_byte):
    schema = record(a=FLAG, b=array(STRING, uniqueItems=True))
    grammar = by_byte.structural_tag(call_tag(schema, "qwen_xml_python"))
    body = '<parameter=a>True</parameter><parameter=b>["x", {}]</parameter>'
    assert [takes(grammar, body.format(item)) for item in ('"y"', '"x"', "'x'")] == [True, False, False]


def test_python_itself_reads_a_call_as_we_do(by_byte):
    schema = record(a={"type": "string", "pattern": "^['\"\\\\a)\t]{3}$"}, b=array(record(c=INTEGER), maxItems=2))
    grammar, rng = by_byte.structural_tag(call_tag(schema, "python")), random.Random(0)
    for _ in range(30):
        body = walk(Ours(grammar), "python", rng).removeprefix(BEGIN).removesuffix(END)
        keywords = ast.parse(f"f{body}", mode="eval").body.keywords
        value, _, is_valid = read(body, schema, "python")
        assert (json.dumps(value), is_valid) == (json.dumps({k.arg: ast.literal_eval(k.value) for k in keywords}), True)


@pytest.mark.parametrize(("schema", "words"), [(record(**{"a=b": STRING}), ": no key may"), (STRING, "no object")])
def test_what_a_call_cannot_spell_is_refused(by_byte, schema, words):
    with pytest.raises(UnsupportedSchemaError, match=words):
        by_byte.structural_tag(call_tag(schema, "python"))
