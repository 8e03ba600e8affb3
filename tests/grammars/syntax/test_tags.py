import itertools
import json
import random
import re

import pytest

from structgen_grammars import Constraint, GrammarCompiler, GrammarError, InvalidSchemaError, UnsupportedSchemaError
from tests.grammars.driving import admits, after, allowed, tokens_of


def record(name, kind):
    return {"type": "object", "properties": {name: {"type": kind}}, "required": [name], "additionalProperties": False}


def fmt(kind, **keys):
    return {"type": kind, **keys}


def text(value):
    return fmt("const_string", value=value)


def value_of(schema):
    return fmt("json_schema", json_schema=schema)


def tag(begin, content, end):
    return fmt("tag", begin=begin, content=content, end=end)


def whole(format_):
    return {"type": "structural_tag", "format": format_}


ADD, SAY = record("a", "integer"), record("s", "string")
CALLS = [tag("<fn=add>", value_of(ADD), "</fn>"), tag("<fn=say>", value_of(SAY), "</fn>")]
LEGACY = {
    "type": "structural_tag",
    "structures": [
        {"begin": call["begin"], "schema": call["content"]["json_schema"], "end": "</fn>"} for call in CALLS
    ],
    "triggers": ["<fn="],
}
TRIGGERED = fmt("triggered_tags", triggers=["<fn="], tags=CALLS)
CALL = '<fn=add>{"a": 1}</fn>'


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
@pytest.mark.parametrize("form", [LEGACY, whole(TRIGGERED)], ids=["legacy", "format"])
class TestBothForms:
    def test_text_is_free_around_calls(self, compiler_for, backend, form):
        grammar = compiler_for(backend).structural_tag(form)
        for output in ("", "1 <f 2 é\n", f"So {CALL} and{CALL}{CALL}.", '<fn=say>{"s": "a</fn>b <fn=x"}</fn>'):
            assert admits(grammar, output) and grammar.check(output)
        for output in ("<fn=", "<fn=sub>", '<fn=add>{"s": "x"}</fn>', '<fn=add>{"a": 1}', '<fn=say>{"s": "a</fn>'):
            assert not grammar.check(output)

    def test_a_trigger_split_across_tokens_still_binds(self, compiler_for, backend, form):
        grammar = compiler_for(backend).structural_tag(form)
        matcher = after(grammar, "x", "<", "f", "n", "=")
        assert {grammar.vocabulary.token_bytes(token)[:1] for token in allowed(matcher)} == {b"a", b"s"}


@pytest.mark.parametrize(
    ("flags", "good"),
    [
        ({}, ["", "x", CALL, "x" + CALL, CALL + "x", CALL * 2]),
        ({"at_least_one": True}, [CALL, CALL + "x", CALL * 2]),
        ({"stop_after_first": True}, ["", "x", CALL, "x" + CALL]),
        ({"at_least_one": True, "stop_after_first": True}, [CALL]),
        ({"excludes": ["x"]}, ["", CALL, CALL * 2]),
    ],
)
def test_the_flags_of_triggered_tags(compiler, flags, good):
    grammar = compiler.structural_tag(whole(TRIGGERED | flags))
    assert list(filter(grammar.check, ["", "x", CALL, "x" + CALL, CALL + "x", CALL * 2])) == good


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
@pytest.mark.parametrize(
    ("format_", "good", "bad"),
    [
        (fmt("tags_with_separator", tags=CALLS, separator=", "), ["", CALL, f"{CALL}, {CALL}"], [CALL * 2, "x"]),
        (fmt("tags_with_separator", tags=CALLS, separator="", at_least_one=True), [CALL * 2], [""]),
        (fmt("tags_with_separator", tags=CALLS, separator="", stop_after_first=True), ["", CALL], [CALL * 2]),
        (tag("<t>", fmt("any_text"), ["</t>", "!"]), ["<t>a</ t></t>", "<t>!"], ["<t>a!b</t>", "<t>a"]),
        (fmt("any_text", excludes=["no"]), ["", "n o"], ["a no"]),
        (fmt("sequence", elements=[fmt("regex", pattern="a+"), text("ab")]), ["aab", "aaab"], ["ab"]),
        (fmt("sequence", elements=[fmt("any_text"), text("A:"), value_of(ADD)]), ['hm {} A:{"a": 1}'], ["A:{}"]),
        (fmt("repeat", content=CALLS[0], min=2, max=3), [CALL * 2, CALL * 3], [CALL, CALL * 4]),
        (fmt("repeat", content=text("a"), min=2, max=-1), ["aa", "aaaaa"], ["a"]),
        (tag("<", fmt("grammar", grammar='root ::= "(" root ")" | ""'), ">"), ["<(())>", "<>"], ["<(()>"]),
        (fmt("or", elements=[value_of(ADD), value_of(SAY)]), ['{"a": 1}', '{"s": ""}'], ['{"a": ""}']),
    ],
)
def test_formats(byte_vocabulary, backend, format_, good, bad):
    grammar = GrammarCompiler(byte_vocabulary, backend=backend).structural_tag(whole(format_))
    assert [output for output in good + bad if admits(grammar, output)] == good


def random_format(rng, size):
    """A format and the regex that means the same. The only JSON value is 7."""
    if size == 1:
        leaves = [(text("a"), "a"), (text("ab"), "ab"), (fmt("regex", pattern="[ab]+"), "[ab]+")]
        return rng.choice([*leaves, (value_of({"const": 7}), "7"), (value_of({"const": 7}), "7")])
    cut = rng.randrange(1, size)
    (left, first), (right, second) = random_format(rng, cut), random_format(rng, size - cut)
    format_, pattern = rng.choice(
        [
            (fmt("sequence", elements=[left, right]), first + second),
            (fmt("or", elements=[left, right]), f"{first}|{second}"),
        ]
    )
    loops = [("optional", "?", {}), ("star", "*", {}), ("plus", "+", {}), ("repeat", "{1,2}", {"min": 1, "max": 2})]
    kind, sign, keys = rng.choice(loops)
    return (
        (fmt(kind, content=format_, **keys), f"(({pattern}){sign})")
        if rng.random() < 0.5
        else (format_, f"({pattern})")
    )


def test_random_formats_agree_with_re(byte_vocabulary):
    compiler, rng = GrammarCompiler(byte_vocabulary), random.Random(0)
    outputs = ["".join(chars) for size in range(5) for chars in itertools.product("ab7", repeat=size)]
    for _ in range(80):
        format_, pattern = random_format(rng, rng.randint(2, 5))
        grammar = compiler.structural_tag(whole(format_))
        assert list(filter(grammar.check, outputs)) == list(filter(re.compile(pattern).fullmatch, outputs)), pattern


@pytest.mark.parametrize(
    ("opener", "closer"), [("<tool_call>", "</tool_call>"), ("[TOOL_CALLS]", ""), ("<|python_tag|>", "")]
)
def test_a_marker_binds_as_its_token_and_spelt_out(compiler, opener, closer):
    call = tag(f'{opener}\n{{"name": "add", "arguments": ', value_of(ADD), "}\n" + closer)
    grammar = compiler.structural_tag(whole(fmt("triggered_tags", triggers=[opener], tags=[call])))
    body, markers = '\n{"name": "add", "arguments": {"a": 1}}\n', compiler.vocabulary.markers
    assert admits(grammar, "Sure.", opener, body, closer, opener, body, closer, "Done.")
    assert grammar.check(opener + body + closer)
    for matcher in (after(grammar, opener), after(grammar, opener[:3], opener[3:])):
        assert matcher.accept_forced()[:3] == tokens_of(compiler.vocabulary, body)[:3]
        assert not matcher.is_complete()
    in_free_text = {name for name, token in markers.items() if token in allowed(after(grammar, "Sure."))}
    assert in_free_text == {opener, "<think>", "</think>", "<tool_call>", "</tool_call>"}


def test_a_trigger_that_overlaps_itself_binds_at_its_first_occurrence(compiler):
    grammar = compiler.structural_tag(
        whole(fmt("triggered_tags", triggers=["``"], tags=[tag("``j", value_of(ADD), ";")]))
    )
    assert grammar.check('`x``j{"a": 1};') and not grammar.check('```j{"a": 1};')


@pytest.mark.parametrize("marker", [None, "</think>"])
def test_a_call_and_an_answer_may_begin_alike(compiler, marker):
    call = tag('{"name": "add", "parameters": ', value_of(ADD), "}")
    either = whole(fmt("or", elements=[call, value_of(record("name", "string"))]))
    grammar, start = compiler.compile(Constraint("structural_tag", json.dumps(either), after=marker)), marker or ""
    assert admits(grammar, start, '{"name": "add", "parameters": {"a": 1}}')
    assert admits(grammar, start, '{"name": "adder"}')
    matcher = after(grammar, start, '{"name": "add')
    before, twin = allowed(matcher), matcher.fork()
    assert twin.accept(*tokens_of(compiler.vocabulary, '"}')) and twin.is_finished()
    twin.rollback(1)
    assert allowed(twin) == allowed(matcher) == before


def test_a_hundred_tools(compiler):
    calls = [
        tag(f'<tool_call>{{"name": "f{i}", "arguments": ', value_of(record(f"p{i}", "integer")), "}</tool_call>")
        for i in range(100)
    ]
    lowered = compiler.lower(
        Constraint("structural_tag", json.dumps(whole(fmt("triggered_tags", triggers=["<tool_call>"], tags=calls))))
    )
    assert len(lowered.program) < 1500 * len(calls)
    assert admits(
        compiler.bind(lowered), "Hi", "<tool_call>", '{"name": "f42", "arguments": {"p42": 1}}', "</tool_call>"
    )


def test_a_schemas_guard_holds_inside_a_tag_and_only_there(compiler):
    distinct = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    calls = [tag("<tool_call>set", value_of(distinct), ";"), tag("<tool_call>list", value_of({"type": "array"}), ";")]
    grammar = compiler.structural_tag(whole(fmt("triggered_tags", triggers=["<tool_call>"], tags=calls)))
    assert admits(grammar, "[1, 1]", "<tool_call>", "list[1, 1];", "<tool_call>", "set[1, 2];")
    assert not admits(grammar, "<tool_call>", "set[1, 1];")


def test_xgrammars_own_classes_are_understood(compiler):
    from xgrammar import structural_tag as theirs

    calls = [theirs.TagFormat(begin="<fn=add>", content=theirs.JSONSchemaFormat(json_schema=ADD), end="</fn>")]
    dumped = theirs.StructuralTag(format=theirs.TriggeredTagsFormat(triggers=["<fn="], tags=calls)).model_dump()
    assert compiler.structural_tag(dumped).check("x" + CALL)


@pytest.mark.parametrize(
    ("form", "kind", "message"),
    [
        ("{", GrammarError, "not JSON"),
        ({"type": "structural_tag"}, GrammarError, "'format' is required"),
        (LEGACY | {"triggers": ["<call"]}, GrammarError, "#/triggers: no trigger is a prefix of the begin '<fn=add>'"),
        (LEGACY | {"triggers": [""]}, GrammarError, "#/triggers: must be a list of strings that are not empty"),
        (whole(fmt("anything")), UnsupportedSchemaError, "#/format/type: the format type 'anything'"),
        (whole(value_of(ADD) | {"style": "yaml"}), UnsupportedSchemaError, "#/format/style: the style 'yaml'"),
        (whole(fmt("any_text", max_words=1)), UnsupportedSchemaError, "#/format/max_words"),
        (whole(fmt("any_text", max_tokens=-1)), GrammarError, "#/format/max_tokens: must not be negative"),
        (whole(fmt("token", token="two words")), GrammarError, "#/format/token: 'two words' is not one token"),
        (whole(fmt("token", token=10**7)), GrammarError, "#/format/token: there is no token 10000000"),
        (whole(fmt("token", token="<|im_end|>")), UnsupportedSchemaError, "ends the output"),
        (whole(fmt("any_tokens", exclude_tokens=[1.5])), GrammarError, "#/format/exclude_tokens: must be a list"),
        (whole(fmt("dispatch", rules=[["", text("a")]])), GrammarError, "#/format/rules/0: must be a list of a string"),
        (whole(fmt("token_triggered_tags", trigger_tokens=[5], tags=CALLS)), GrammarError, "#/format/tags/0/begin"),
        (whole(fmt("grammar", grammar='root ::= "a"', syntax="peg")), GrammarError, "#/format/syntax"),
        (whole(value_of({"const": "a"}) | {"excludes": ["a"]}), GrammarError, "holds 'a', which is excluded"),
        (whole(fmt("or", elements=[])), GrammarError, "#/format/elements: must not be empty"),
        (whole(fmt("repeat", content=text("a"), min=2, max=1)), GrammarError, "#/format/max"),
        (whole(tag(1, text("a"), "")), GrammarError, "#/format/begin: must be a string"),
        (whole(fmt("regex", pattern="(")), GrammarError, "#/format/pattern: the regex is not valid"),
        (whole(tag("", value_of({"type": "strng"}), "")), InvalidSchemaError, "#/format/content/json_schema/type: "),
    ],
)
def test_refusals_name_the_place(compiler, form, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        compiler.structural_tag(form)


def test_forced_back_ends_refuse_what_they_cannot_enforce(compiler_for):
    with pytest.raises(UnsupportedSchemaError, match="cannot enforce free text"):
        compiler_for("outlines").structural_tag(LEGACY)
    with pytest.raises(UnsupportedSchemaError, match=r"control token \[TOOL_CALLS\]"):
        compiler_for("xgrammar").structural_tag(whole(tag("[TOOL_CALLS]", value_of(ADD), "")))
