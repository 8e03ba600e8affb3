"""The styles of tool arguments: what each admits, what is read back, and what is refused."""

import copy
import dataclasses
import json
import random
from itertools import product, takewhile

import pytest
from tokenizers import AddedToken

from benchmarks.grammars.styles import BEGIN, END, SHARED_STYLES, WIDEST, Ours, Theirs, admits, call_tag, spell, walk
from benchmarks.grammars.walks import judge_for
from structgen_grammars import (
    Constraint,
    GrammarCompiler,
    GrammarError,
    UnsatisfiableSchemaError,
    UnsupportedSchemaError,
)
from structgen_grammars.schema.styles.reading import read_arguments
from structgen_grammars.schema.styles.table import STYLES
from structgen_grammars.schema.validator import Validator
from tests.grammars import driving
from tests.grammars.schema import random_schemas

M3 = "minimax_m3_xml"
NS, DSML = "]<]minimax[>[", "\uff5cDSML\uff5c"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
every_style = pytest.mark.parametrize("style", STYLES)
guarded_styles = pytest.mark.parametrize("style", [name for name in STYLES if name != M3])


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def takes(grammar, body):
    return admits(Ours(grammar), BEGIN + body + END)


def read(body, schema, style):
    return read_arguments(body, STYLES[style], Validator(json.dumps(schema)))


SPELLINGS = {
    "qwen_xml": "<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n",
    "minimax_xml": '<parameter name="city">Oslo</parameter>\n<parameter name="days">[1, 2]</parameter>\n',
    M3: f"{NS}<city>Oslo{NS}</city>{NS}<days>{NS}<item>1{NS}</item>{NS}<item>2{NS}</item>{NS}</days>",
    "deepseek_xml": f'<{DSML}parameter name="city" string="true">Oslo</{DSML}parameter>\n'
    f'<{DSML}parameter name="days" string="false">[1, 2]</{DSML}parameter>\n',
    "deepseek_v4_1_xml": f'<{DSML} parameter name="city" string="true">Oslo</{DSML} parameter>\n'
    f'<{DSML} parameter name="days" string="false">[1, 2]</{DSML} parameter>\n',
    "glm_xml": "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>"
    "<arg_key>days</arg_key><arg_value>[1, 2]</arg_value>",
    "cohere_xml": '<cofl:value name="city" type="raw">Oslo</cofl:value><cofl:value name="days" type="list">'
    '<cofl:value type="json">1</cofl:value><cofl:value type="json">2</cofl:value></cofl:value>',
    "kimi_k3_xml": '<|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>'
    '<|open|>argument key="days" type="array"<|sep|>[1, 2]<|close|>argument<|sep|>',
    "gemma": '{city:<|"|>Oslo<|"|>,days:[1,2]}',
    "python": "(city='Oslo', days=[1, 2])",
}
SPELLINGS |= {f"{name}_python": SPELLINGS[name] for name in ("qwen_xml", "gemma")}
TRIP = record(city=STRING, days=array(INTEGER))


def test_every_style_of_xgrammar_is_known():
    from xgrammar.structural_tag import JSONSchemaFormat

    assert set(JSONSchemaFormat.model_fields["style"].annotation.__args__) == {"json", *SHARED_STYLES}


@every_style
def test_a_family_s_own_spelling_is_taken_and_read_back(by_byte, style):
    grammar, body = by_byte.structural_tag(call_tag(TRIP, style)), SPELLINGS[style]
    assert takes(grammar, body)
    assert grammar.check(BEGIN + body + END)
    assert read(body, TRIP, style) == ({"city": "Oslo", "days": [1, 2]}, len(body.rstrip()), True)
    assert not grammar.check(BEGIN + body.replace("2", "2.5") + END)


KEYWORDS = [
    (record(a={"type": "string", "pattern": "^[A-Z]{2}-\\d+$"}), [{"a": "AB-1"}], [{"a": "AB-"}, {"a": " AB-1"}]),
    (record(a={"type": "string", "format": "date"}), [{"a": "2024-02-29"}], [{"a": "2023-02-29"}]),
    (
        record(a={"type": "string", "minLength": 2, "maxLength": 3}),
        [{"a": 'é"\\'}, {"a": "\n<\n"}],
        [{"a": "a"}, {"a": "abcd"}],
    ),
    (
        record(a={"enum": ["x y", "", 3, None]}),
        [{"a": "x y"}, {"a": ""}, {"a": 3}, {"a": None}],
        [{"a": "x"}, {"a": 4}],
    ),
    (record(a={"type": "integer", "multipleOf": 7, "maximum": 50}), [{"a": -14}], [{"a": 15}, {"a": 56}]),
    (record(a=array(INTEGER, contains={"const": 5}, maxItems=2)), [{"a": [1, 5]}], [{"a": [1]}, {"a": [5, 5, 5]}]),
    (record(a=array({"enum": ["x", "y"]}, uniqueItems=True)), [{"a": ["y", "x"]}, {"a": []}], [{"a": ["x", "x"]}]),
    (record(a={"type": ["string", "array"], "maxLength": 5}), [{"a": [1, 2, 3]}, {"a": "abc"}], [{"a": "abcdef"}]),
    ({"properties": {"a": INTEGER, "b": INTEGER}, "minProperties": 1}, [{"b": 1}], [{}, {"b": 1, "a": 1}, {"c": 1}]),
    (
        {"oneOf": [record(kind={"const": "n"}, v=INTEGER), record(kind={"const": "s"}, v={"enum": ["one"]})]},
        [{"kind": "n", "v": 1}, {"kind": "s", "v": "one"}],
        [{"kind": "s", "v": 1}],
    ),
    (
        {"type": "object", "properties": {"n": INTEGER, "next": {"$ref": "#"}}, "required": ["n"]},
        [{"n": 1, "next": {"n": 2, "next": {"n": 3}}}],
        [{"n": 1, "next": {}}],
    ),
    (
        {"properties": {"a": INTEGER, "b": INTEGER}, "dependentRequired": {"a": ["b"]}, "not": record(b={"const": 0})},
        [{"a": 1, "b": 0}, {}],
        [{"a": 1}, {"b": 0}],
    ),
]


@every_style
def test_keywords_are_enforced(by_byte, style):
    for schema, valid, invalid in KEYWORDS:
        grammar = by_byte.structural_tag(call_tag(schema, style))
        for value in valid:
            assert takes(grammar, spell(value, style)), (schema, value)
            assert read(spell(value, style), schema, style)[::2] == (value, True)
        assert not [value for value in invalid if takes(grammar, spell(value, style))], schema


@pytest.mark.parametrize("style", ["qwen_xml", "cohere_xml"])
@pytest.mark.parametrize("key_order", ["schema", "any"])
def test_elements_are_counted_though_no_mark_ends_them(by_byte, style, key_order):
    for least, most, required in product((0, 1, 2), (2, 9), ([], ["b"])):
        counts = {"minProperties": least, "maxProperties": most, "required": required}
        schema = {"properties": dict.fromkeys("ab", INTEGER), "additionalProperties": INTEGER, **counts}
        grammar = by_byte.structural_tag(call_tag(schema, style), key_order=key_order)
        for keys in ["", "a", "b", "x", "ab", "bx", "abx", *["ba", "xb", "xab"] * (key_order == "any")]:
            is_valid = least <= len(keys) <= most and set(required) <= set(keys)
            assert takes(grammar, spell(dict.fromkeys(keys, 1), style)) == is_valid, (counts, keys)


@guarded_styles
def test_the_options_apply(by_byte, style):
    tag, value = call_tag({"properties": {"a": INTEGER, "b": INTEGER}}, style), {"b": 1, "a": 2}
    assert takes(by_byte.structural_tag(tag, key_order="any"), spell(value, style))
    assert takes(by_byte.structural_tag(tag, extra_keys=True), spell({"a": 1, "c d": [{"e": None}]}, style))


@pytest.mark.parametrize("style", [name for name, style in STYLES.items() if style.terminator])
def test_no_string_holds_the_closing_marker(by_byte, style):
    marker = STYLES[style].terminator
    schema = record(a={"type": "string", "maxLength": 60}, b=array(STRING), c={"enum": ["x", marker]})
    grammar, good = by_byte.structural_tag(call_tag(schema, style)), {"a": marker[:-1], "b": [marker[1:]], "c": "x"}
    assert takes(grammar, spell(good, style))
    for change in ({"a": f"1{marker}2"}, {"b": [marker]}, {"c": marker}):
        assert not takes(grammar, spell(good | change, style))


@pytest.mark.parametrize(
    ("style", "schema", "pointer", "words"),
    [
        ("qwen_xml", record(a={"const": "x</parameter>"}), "/properties/a", "no string may hold '</parameter>'"),
        (
            "glm_xml",
            record(a=record(b={"type": "string", "pattern": "</arg_value>"})),
            "/properties/a/properties/b",
            "hold",
        ),
        ("qwen_xml", record(**{"a>b": STRING}), "", "no key may"),
        ("gemma", record(a=record(**{"xml:lang": STRING})), "/properties/a", "no key may"),
        ("qwen_xml", array(STRING), "", "admits no object"),
        (M3, record(a={"type": "object", "additionalProperties": STRING}), "/properties/a", "have no name"),
        (M3, record(a=array(STRING, uniqueItems=True)), "/properties/a", "uniqueItems"),
    ],
)
def test_what_a_style_cannot_spell_is_refused_with_its_place(by_byte, style, schema, pointer, words):
    with pytest.raises(UnsupportedSchemaError, match=words) as refusal:
        by_byte.structural_tag(call_tag(schema, style))
    assert refusal.value.pointer.startswith("#/format/content/json_schema" + pointer)


def test_other_refusals(by_byte):
    with pytest.raises(UnsatisfiableSchemaError):
        by_byte.structural_tag(call_tag(record(a=False), "qwen_xml"))
    with pytest.raises(UnsupportedSchemaError, match=r"#/format/content/style: .* qwen_xml"):
        by_byte.structural_tag(call_tag(TRIP, "yaml"))
    with pytest.raises(UnsupportedSchemaError, match="only the llguidance back end"):
        GrammarCompiler(by_byte.vocabulary, backend="outlines").structural_tag(call_tag(TRIP, "gemma"))


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (record(a=STRING, b=INTEGER), {"a": "42", "b": 42}),
        (record(a={}, b={"type": ["string", "null"]}), {"a": 42, "b": None}),
        (record(a={"anyOf": [STRING, {"type": "integer", "maximum": 9}]}), {"a": "42"}),
        (record(a=STRING, b=STRING), {"a": '{"k": 1}', "b": '"quoted"'}),
        (record(a=array(STRING), b=record(item=INTEGER), c=record()), {"a": [], "b": {"item": 1}, "c": {}}),
        (
            {"properties": {"k": {"const": "s"}}, "if": {"required": ["k"]}, "then": record(k={}, v=STRING)},
            {"k": "s", "v": "1"},
        ),
        ({"not": record(a=INTEGER)}, {"a": "1"}),
        (
            {
                "anyOf": [
                    record(**dict.fromkeys("abcdefghijklmn", kind), z={"const": z})
                    for kind, z in [(INTEGER, 1), (STRING, 2)]
                ]
            },
            dict.fromkeys("abcdefghijklmn", "7") | {"z": 2},
        ),
    ],
)
@pytest.mark.parametrize("style", ["qwen_xml", M3])
def test_the_schema_says_what_an_unmarked_text_means(style, schema, value):
    found, _, is_valid = read(spell(value, style), schema, style)
    assert (json.dumps(found), is_valid) == (json.dumps(value), True)


@every_style
def test_reading_tells_invalid_from_malformed(style):
    assert read(spell({"city": "Oslo"}, style), TRIP, style)[::2] == ({"city": "Oslo"}, False)
    body = spell({"city": "Oslo", "citz": "Rome"}, style)
    for text in (body[:-3], body.replace("citz", "city")):
        with pytest.raises(ValueError, match=r"unfinished|not closed|missing|repeated"):
            read(text, TRIP, style)


GUARDED = [
    {
        "type": "object",
        "propertyNames": {"pattern": "^[ab]{1,7}$"},
        "additionalProperties": {"const": 1},
        "minProperties": 6,
    },
    record(a=array({"type": "string", "pattern": "^[ab]{1,2}$"}, uniqueItems=True, minItems=5)),
    record(a=array({"type": "integer", "minimum": 0, "maximum": 70}, uniqueItems=True, minItems=20)),
    record(a=array(record(b={"type": "boolean"}, c={"enum": ["x", "y"]}), uniqueItems=True, minItems=4)),
    record(
        **{
            "a&b": {
                "type": "object",
                "patternProperties": {"^[xy]{1,7}$": {"const": 0}},
                "additionalProperties": False,
                "minProperties": 5,
            }
        }
    ),
]


@guarded_styles
def test_keys_and_unique_items_never_repeat(by_byte, style):
    rng = random.Random(style)
    for schema in GUARDED:
        text = walk(Ours(by_byte.structural_tag(call_tag(schema, style))), style, rng)
        assert read(text.removeprefix(BEGIN), schema, style).is_valid, text


@pytest.mark.parametrize("style", ["qwen_xml", "kimi_k3_xml", "gemma"])
def test_no_element_opens_once_the_keys_are_used_up(by_byte, style):
    value = {f"k{index}": 1 for index in range(66)}
    grammar = by_byte.structural_tag(call_tag({"properties": dict.fromkeys(value, INTEGER)}, style), key_order="any")
    cursor, body = Ours(grammar), spell(value, style).removesuffix("}")
    assert cursor.take((BEGIN + body).encode())
    if style == "gemma":
        assert ord(",") not in cursor.allowed()
    else:
        assert cursor.take(b"<")
        assert cursor.allowed() == [ord("/")]


def test_text_that_only_looks_like_json_or_a_call_is_not_guarded(by_byte):
    schema = {"properties": {"code": STRING}, "additionalProperties": {"type": "object"}}
    call = call_tag(schema, "qwen_xml")["format"]
    thought = {"type": "tag", "begin": "(", "content": {"type": "any_text"}, "end": ")"}
    grammar = by_byte.structural_tag({"format": {"type": "sequence", "elements": [thought, call]}})
    once = '<parameter=x>{"a": 1}</parameter>'
    code = '<parameter=code>{"a": 1, "a": 1}</parameter>'
    assert grammar.check(f"({BEGIN}{once * 2}<parameter=y>){BEGIN}{code}{once}{END}")
    assert not grammar.check(f"({BEGIN}<parameter=y>){BEGIN}{once * 2}{END}")
    assert not grammar.check(f'(){BEGIN}<parameter=x>{{"a": 1, "a": 1}}</parameter>{END}')


@pytest.mark.parametrize("style", ["qwen_xml", "glm_xml"])
def test_a_bracket_means_the_same_in_every_branch(by_byte, style):
    unique = array(INTEGER, uniqueItems=True)
    text = record(a=STRING, z={"const": 1})
    for other in (record(a=unique), {"type": "object", "additionalProperties": unique}):
        grammar = by_byte.structural_tag(call_tag({"anyOf": [text, other]}, style))
        assert takes(grammar, spell({"a": [1, 2]}, style))
        assert takes(grammar, spell({"a": "see [1, 1]", "z": 1}, style))
        assert not takes(grammar, spell({"a": [1, 1]}, style))
        cursor = Ours(grammar)
        assert cursor.take(f"{BEGIN}{STYLES[style].element('a', 'array')[0]}[".encode())
        assert ord("x") not in cursor.allowed()


def test_a_listed_string_that_begins_like_json_can_end(by_byte):
    words = ["{", "{name} or {name}", "[n/a]"]
    schema = record(a={"anyOf": [{"enum": words}, {"type": "object"}, array(INTEGER, uniqueItems=True)]})
    grammar = by_byte.structural_tag(call_tag(schema, "minimax_xml"))
    assert all(takes(grammar, spell({"a": word}, "minimax_xml")) for word in words)


@every_style
def test_a_bounded_string_is_bounded_with_or_without_markup_in_it(by_byte, style):
    tag = call_tag(record(a={"type": "string", "minLength": 2, "maxLength": 3}), style)
    grammar = by_byte.structural_tag(tag)
    for text in map("".join, (letters for size in range(5) for letters in product("é<\n", repeat=size))):
        assert takes(grammar, spell({"a": text}, style)) == (2 <= len(text) <= 3), text
    tag["format"]["content"]["excludes"] = ["ab"]
    assert [takes(by_byte.structural_tag(tag), spell({"a": text}, style)) for text in ("ab", "ba")] == [False, True]


@pytest.fixture(scope="module")
def by_marker(tokenizer):
    """A compiler for whose tokenizer the families' markers are tokens."""
    marked = copy.deepcopy(tokenizer)
    marked.add_tokens(
        [AddedToken(f"<{end}arg_{part}>", special=False) for end in ("", "/") for part in ("key", "value")]
    )
    marked.add_tokens(
        [AddedToken(name, special=True) for name in ('<|"|>', "<|open|>", "<|close|>", "<|sep|>", DSML, NS)]
    )
    return GrammarCompiler(marked)


def parts_of(compiler, body):
    return [part for part in compiler.vocabulary.split_at_markers(BEGIN + body + END, control=True) if part]


@every_style
def test_a_marker_may_be_its_token(by_marker, style):
    grammar = by_marker.structural_tag(call_tag(TRIP, style))
    assert driving.after(grammar, *parts_of(by_marker, SPELLINGS[style])).is_complete()
    assert grammar.check(BEGIN + SPELLINGS[style] + END)


@pytest.mark.parametrize("style", ["qwen_xml", "glm_xml", "cohere_xml", "gemma", "python"])
def test_the_guard_s_mask_is_what_it_accepts(by_marker, style):
    words = array({"type": "string", "pattern": "^(to|the|then)[0-9]{0,2}$"}, uniqueItems=True)
    schema = {"type": "object", "patternProperties": {"^(a|an|and)[0-9]{0,2}$": words}, "additionalProperties": False}
    grammar, vocabulary = by_marker.structural_tag(call_tag(schema, style)), by_marker.vocabulary
    body = spell({"an": ["the", "then", "the12"], "a12": [], "and": ["to"]}, style)
    body = body.replace('"', "'", 4 * (style == "python"))
    likely = [
        t
        for t, text in enumerate(vocabulary.text_bytes)
        if 0 < len(text) < 5 and not text.strip(b"<>=\":,[]'() thenad12")
    ]
    matcher = grammar.matcher()
    for token in driving.tokens_of(vocabulary, *parts_of(by_marker, body)):
        if not matcher.forced_tokens():
            allowed = driving.allowed(matcher)
            assert token in allowed
            for other in allowed.intersection([*likely, *vocabulary.markers.values()]):
                assert matcher.accept(other)
                matcher.rollback(1)
        assert matcher.accept(token)
    for repeat in (body.replace("and", "an"), body.replace("then", "the")):
        assert not grammar.check(BEGIN + repeat + END)


@every_style
def test_verbatim_strings_are_pieces_of_the_source(by_byte, style):
    quote = {"type": "string", "x-verbatim": True}
    schema = record(a=quote, b=array(quote), c={"anyOf": [quote | {"pattern": "^\\d+$"}, {"type": "null"}]})
    grammar, source = by_byte.structural_tag(call_tag(schema, style)), 'She said "hi"\nand left.'
    good = {"a": '"hi"\nand', "b": ['said "hi"'], "c": None}
    assert grammar.check(BEGIN + spell(good, style) + END, source)
    for change in ({"a": "he said"}, {"a": ""}, {"b": ["went"]}, {"c": "12"}):
        assert not grammar.check(BEGIN + spell(good | change, style) + END, source)


@pytest.mark.parametrize("style", SHARED_STYLES)
def test_walks_agree_with_xgrammar_both_ways(by_byte, style):
    optional = {"c": {"type": "boolean"}, "d": {"type": ["string", "null"]}, "e": record(f={"const": 1}, g=STRING)}
    schema = record(a=STRING, b=array({"type": "integer", "minimum": 0, "maximum": 99}, maxItems=2))
    schema["properties"] |= optional
    tag, rng = call_tag(schema, style), random.Random(style)
    ours, theirs = by_byte.structural_tag(tag, whitespace="flexible"), Theirs.compile(tag)
    for _ in range(3):
        assert admits(Theirs(theirs), text := walk(Ours(by_byte.structural_tag(tag)), style, rng)), text
        assert admits(Ours(ours), text := walk(Theirs(theirs), style, rng)), text


@every_style
def test_random_schemas_give_only_valid_values(by_byte, style):
    rng, num_judged = random.Random(style), 0
    for _ in range(50):
        schema = {"type": "object", "required": ["a"], **random_schemas.schema(rng)}
        try:
            grammar = by_byte.structural_tag(call_tag(schema, style), **rng.choice([{}, WIDEST]))
        except GrammarError:
            continue
        if text := walk(Ours(grammar), style, rng, 400):
            assert judge_for(schema)(json.dumps(read(text.removeprefix(BEGIN), schema, style).value).encode()), text
            if (num_judged := num_judged + 1) == 3:
                break
    assert num_judged == 3


@every_style
def test_a_budget_is_kept_wherever_it_falls(by_byte, style):
    word = {"type": "string", "minLength": 2}
    schema = record(**{"a&b": word}, n={"type": ["integer", "null"]}, c=array(record(d=word), minItems=1))
    grammar = by_byte.structural_tag(call_tag(schema, style))
    wanted = (BEGIN + spell({"a&b": 'x<"\n]é', "n": 1234, "c": [{"d": "one"}, {"d": "two"}]}, style) + END).encode()
    matcher = grammar.budget_matcher(1000)
    shortest = len(matcher.ending())
    assert all(map(matcher.accept, wanted))
    for limit in range(shortest, len(wanted), 23):
        matcher = grammar.budget_matcher(limit)
        text = bytes([*takewhile(matcher.accept, wanted), *matcher.ending()])
        assert len(text) <= limit
        assert grammar.check(text.decode())


@pytest.mark.parametrize("style", ["glm_xml", M3, "gemma", "python"])
def test_the_check_does_not_rest_on_the_masks(by_byte, style):
    """A grammar that has the masks of a looser schema still tells a value that its own does not admit."""

    def tag(most):
        tools = {"get": record(n=INTEGER | {"maximum": most}), "get_all": record()}
        calls = [call_tag(schema, style)["format"] | {"begin": BEGIN + name} for name, schema in tools.items()]
        return Constraint(
            "structural_tag", json.dumps({"format": {"type": "triggered_tags", "triggers": [BEGIN], "tags": calls}})
        )

    loose = by_byte.lower(tag(99))
    grammar = by_byte.bind(dataclasses.replace(loose, key="mixed" + style, constraint=tag(9)))
    for number in (9, 10):
        text = f"Só: {BEGIN}get_all{spell({}, style)}{END} and {BEGIN}get{spell({'n': number}, style)}{END}."
        assert grammar.matcher().takes_whole(text)
        assert grammar.check(text) == (number == 9)


def test_two_runs_of_elements_may_adjoin(by_byte):
    runs = [{"type": "qwen_xml_parameter", "json_schema": record(**{key: INTEGER})} for key in "ab"]
    grammar = by_byte.structural_tag({"format": {"type": "sequence", "elements": runs}})
    assert grammar.check(spell({"a": 1, "b": 2}, "qwen_xml"))
    assert not grammar.check(spell({"b": 2, "a": 1}, "qwen_xml"))
