"""Tags whose parts run into one another, and the formats that are about tokens."""

import json
import random
import tracemalloc

import pytest

from benchmarks.grammars.model_tags import MODELS, ModelComparison, variants
from benchmarks.grammars.tag_agreement import Comparison
from structgen_grammars import Constraint, GrammarCompiler, GrammarLimitError, UnsupportedSchemaError
from tests.grammars.driving import admits, after, allowed, tokens_of
from tests.grammars.syntax.test_tags import ADD, CALL, CALLS, SAY, TRIGGERED, fmt, tag, text, value_of, whole

ONE = '{"a": 1}'
BOOLEAN, NUMBER = value_of({"type": "boolean"}), value_of({"type": "number"})
SET = value_of({"type": "array", "items": {"type": "integer"}, "uniqueItems": True})
FREE = fmt("any_text")
NESTED = fmt("grammar", grammar='root ::= "(" root* ")" | [a-z]+')


def seq(*elements):
    return fmt("sequence", elements=list(elements))


def regex(pattern):
    return fmt("regex", pattern=pattern)


def token(name):
    return fmt("token", token=name)


def keeps_parses(grammar):
    return "tree" in json.loads(grammar.lowered.program)[0]


def test_random_tags_agree_with_xgrammar_and_re():
    comparison = Comparison(seed=0)
    assert list(comparison.faults(40)) == []
    assert min(comparison.counts[kind] for kind in ("tags in Lark", "tags that keep every parse")) > 8


def test_a_sample_of_model_tags_agrees_with_xgrammar():
    comparison, rng = ModelComparison(seed=0), random.Random(0)
    for model in MODELS[::2]:
        calling = [one for one in variants(model) if one["tool_choice"] == "required"]
        assert list(comparison.faults(model, [rng.choice(calling)], num_walks=1)) == []
    assert comparison.counts["whole outputs"] > 2


@pytest.mark.parametrize(
    ("format_", "good", "bad"),
    [
        (seq(tag("<w>", regex(".{1,20}"), "</w>"), value_of(ADD)), [f"<w>a</w>{{</w>{ONE}"], ['<w>a</w>{"a": ""}']),
        (seq(regex("[a-z ]+"), text(" is "), BOOLEAN), ["it is true that it is false"], ["it is 1", "it is true so"]),
        (seq(FREE, value_of(ADD)), [ONE, f'Hm {{"a": {ONE}', f"猫{ONE}{ONE}"], ["Hm", ONE + "."]),
        (seq(FREE, text("A: "), value_of(ADD)), [f"A:no. A: {ONE}"], ["A: no", f"A: no. A: {ONE}"]),
        (seq(FREE, tag("<a>", value_of(ADD), "</a>")), [f"<a <a>{ONE}</a>"], [f"<a>x<a>{ONE}</a>"]),
        (seq(FREE, text("A: "), text("yes")), ["A: no. A: yes"], ["A: no"]),
        (seq(NUMBER, text(". Done")), ["12. Done", "1.5. Done"], ["1.. Done"]),
        (seq(NUMBER, regex("[0-9]e")), ["12e", "1e55e"], ["1e"]),
        (fmt("star", content=fmt("or", elements=[value_of(ADD), text('{"a": x')])), [f'{ONE}{{"a": x{ONE}'], ['{"a"']),
        (fmt("plus", content=fmt("or", elements=[SET, value_of({"const": [1, 1]})])), ["[1, 1][1, 2]"], ["[2, 2]"]),
        (seq(regex(r"\[*"), SET, regex(r"\]*")), ["[[1, 2]]"], ["[[1, 1]]"]),
        (seq(regex("[a-z(]*"), NESTED, text("z)")), ["((a)z)", "zz)"], ["z)", "a)z)"]),
        (fmt("star", content=fmt("star", content=BOOLEAN)), ["", "true", "truefalse"], ["t"]),
        (seq(fmt("any_text", excludes=["é"]), BOOLEAN), ["ètrue"], ["étrue"]),
        (tag("", FREE, "``"), ["a```"], ["a``b``"]),
        (seq(fmt("any_text", max_chars=3), text("!")), ["é猫a!", "!!!!"], ["abcd!"]),
        (fmt("repeat", content=CALLS[0], min=2, max=10**6), [CALL * 3], [CALL]),
        (fmt("dispatch", rules=[["n=", NUMBER], ["?", BOOLEAN]], excludes=["#"]), ["a n=1. ?true"], ["n=x", "#"]),
        (fmt("dispatch", rules=[["n=", NUMBER]], loop=False), ["a", "a n=1"], ["n=1 a"]),
        (
            seq(regex(r"[\s\S]*"), text("!"), value_of(ADD) | {"style": "qwen_xml"}, FREE),
            ["! <parameter=!<parameter=a>1</parameter><parameter="],
            ["!<parameter=a>x</parameter>"],
        ),
    ],
)
def test_a_part_may_hold_what_follows_it(compiler, format_, good, bad):
    grammar = compiler.structural_tag(whole(format_))
    assert [output for output in good + bad if admits(grammar, output)] == good
    assert list(filter(grammar.check, good + bad)) == good


def test_ordinary_tags_stay_in_one_grammar(compiler):
    thinking = tag("<think>", FREE, "</think>")
    styled = tag("<f>", value_of(ADD) | {"style": "qwen_xml"}, "\n</f>")
    for format_ in (
        seq(thinking, TRIGGERED),
        seq(thinking, regex(r"\s{0,4}"), value_of(True)),
        fmt("triggered_tags", triggers=["<f>"], tags=[styled]),
        fmt("or", elements=[value_of(SAY), tag('{"name": ', value_of(ADD), "}")]),
        seq(regex("[a-z]+"), value_of(ADD), text("."), NESTED),
    ):
        assert not keeps_parses(compiler.structural_tag(whole(format_)))


def test_a_regex_may_hold_a_marker_that_is_a_token(compiler):
    for rest in (text("!"), value_of({"const": "!"})):
        grammar = compiler.structural_tag(whole(seq(regex(".*"), text("</think>"), rest)))
        assert grammar.check("a</think>b</think>" + ("!" if "value" in rest else '"!"'))
    grammar = compiler.structural_tag(whole(seq(regex(".*"), text("[TOOL_CALLS]"), value_of(ADD))))
    assert admits(grammar, "a", "[TOOL_CALLS]", ONE) and admits(grammar, "a[TOOL_CALLS]b", "[TOOL_CALLS]", ONE)
    assert not admits(grammar, "a", "[TOOL_CALLS]", "b", "[TOOL_CALLS]", ONE)


def test_a_recursive_grammar_may_open_with_the_space_after_the_thinking(compiler):
    grammar = compiler.compile(Constraint("ebnf", 'root ::= " (" root? ")"', after="</think>"))
    assert admits(grammar, "Hm", "</think>", " ( ())") and not admits(grammar, "</think>", "()")


def test_forcing_forks_and_rollbacks_inside_a_value(compiler):
    grammar, vocabulary = compiler.structural_tag(whole(seq(regex("[a-z{]{1,3}"), value_of(SAY)))), compiler.vocabulary
    matcher = after(grammar, "abc")
    assert keeps_parses(grammar) and matcher.accept_forced() == tokens_of(vocabulary, '{"s":')
    before, ending = allowed(matcher), tokens_of(vocabulary, ' "hello there"}')
    assert matcher.accept(ending[0])
    twin = matcher.fork()
    assert all(map(twin.accept, ending[1:])) and twin.is_finished() and not matcher.is_complete()
    twin.rollback(len(ending))
    assert allowed(twin) == before and all(map(matcher.accept, ending[1:]))


def test_a_verbatim_string_after_free_text(compiler):
    grammar = compiler.structural_tag(whole(seq(FREE, value_of({"type": "string", "x-verbatim": True}))))
    assert grammar.check('So "not" but "red fox"', "a red fox") and not grammar.check('So "blue"', "a red fox")


THOUGHT = tag(token("<think>"), fmt("any_tokens", max_tokens=3, exclude_tokens=["<tool_call>"]), token("</think>"))
TOKEN_CALL = tag(token("[TOOL_CALLS]"), value_of(ADD), token("</tool_call>"))
TOKEN_CALLS = fmt("token_triggered_tags", trigger_tokens=["[TOOL_CALLS]"], tags=[TOKEN_CALL])


@pytest.mark.parametrize(
    ("format_", "good", "bad"),
    [
        (THOUGHT, ["<think>", "a b c", "</think>"], ["<think>", "a b c d", "</think>"]),
        (THOUGHT, ["<think>", "<|python_tag|>", "</think>"], ["<think>", "<tool_call>", "</think>"]),
        (TOKEN_CALLS, ["Hi", "[TOOL_CALLS]", ONE, "</tool_call>", "."], ["Hi", "[TOOL_CALLS]", "no"]),
        (fmt("token_dispatch", rules=[["<think>", BOOLEAN]]), ["It", "<think>", "true", " so"], ["It", "<think>"]),
        (seq(token("a"), text("b")), ["a", "b"], ["a", "c"]),
        (seq(fmt("exclude_token", exclude_tokens=["a"]), text("!")), ["hello", "!"], ["a", "!"]),
        (seq(fmt("any_tokens", exclude_tokens=["1"]), NUMBER), ["so ", "1", "1"], ["so ", "1", "x"]),
    ],
)
def test_formats_of_tokens(compiler, format_, good, bad):
    grammar = compiler.structural_tag(whole(format_))
    assert admits(grammar, *good) and grammar.check("".join(good))
    assert not admits(grammar, *bad) and not grammar.check("".join(bad))


def test_a_token_cannot_be_spelt_out(compiler):
    grammar = compiler.structural_tag(whole(THOUGHT))
    assert not admits(grammar, "<th", "ink>", "</think>")
    assert grammar.matcher().forced_tokens() == tokens_of(compiler.vocabulary, "<think>")


def test_free_text_within_a_number_of_tokens(compiler):
    grammar = compiler.structural_tag(whole(tag("(", fmt("any_text", max_tokens=3), ")")))
    assert admits(grammar, "(", "one two three", ")") and admits(grammar, "(", "one two", ".)")
    assert after(grammar, "(", "one two three").accept_forced() == tokens_of(compiler.vocabulary, ")")


def test_the_keys_of_a_json_schema(compiler):
    pair = {"properties": {"a": {"type": "string"}, "b": True}, "required": ["a", "b"], "type": "object"}
    outputs = ['{"b": 1, "a": ""}', '{"a": "<x", "b": 1}', '{"a": "", "b": {"k": ["<x"]}}', '{"a":   "", "b": 1}']
    for keys, good in [
        ({"any_order": True}, [0, 1, 2, 3]),
        ({"excludes": ["<x"]}, [3]),
        ({"max_whitespace_cnt": 2}, [1, 2]),
    ]:
        grammar = compiler.structural_tag(whole(value_of(pair) | keys), whitespace="flexible")
        assert [index for index, output in enumerate(outputs) if grammar.check(output)] == good


@pytest.mark.parametrize(
    "format_", [seq(regex(r"[\s\S]*"), text("A: "), value_of(ADD)), seq(THOUGHT, TOKEN_CALLS | {"at_least_one": True})]
)
def test_an_output_ends_within_its_budget(compiler, format_):
    grammar, rng = compiler.structural_tag(whole(format_)), random.Random(0)
    matcher, tokens = grammar.budget_matcher(20), []
    while not matcher.is_finished():
        drawn = rng.choice(sorted(allowed(matcher)))
        if matcher.vouches_for(drawn):
            assert matcher.accept(drawn)
            tokens.append(drawn)
    assert matcher.is_complete() and len(tokens) <= 20
    assert '{"a":' in b"".join(map(compiler.vocabulary.token_bytes, tokens)).decode(errors="replace")


def test_too_many_parses_fail_one_matcher(byte_vocabulary, monkeypatch):
    format_ = seq(fmt("grammar", grammar='root ::= "1" root? root? "1"?'), NUMBER)
    grammar = GrammarCompiler(byte_vocabulary).structural_tag(whole(format_))
    monkeypatch.setattr("structgen_grammars.backends.parses.automaton.MAX_PARSE_STEPS", 200)
    with pytest.raises(GrammarLimitError, match="too many ways"):
        after(grammar, "1" * 300)
    assert grammar.check("11.5")


def test_a_long_excluded_string_takes_memory_by_its_length(byte_vocabulary):
    format_ = fmt("any_text", max_chars=500, excludes=["abc" * 5000, "bcx", "ca!"])
    tracemalloc.start()
    try:
        grammar = GrammarCompiler(byte_vocabulary).structural_tag(whole(format_))
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert grammar.check("abcabc abx") and not grammar.check("abcabcx") and not grammar.check("abca!")


def test_a_table_of_many_parses_starts_afresh(byte_vocabulary, monkeypatch):
    grammar = GrammarCompiler(byte_vocabulary).structural_tag(whole(seq(NESTED, token(48))))
    expected = allowed(after(grammar, "((ab)"))
    monkeypatch.setattr("structgen_grammars.backends.parses.masks._MAX_PARSES", 0)
    assert allowed(after(grammar, "((ab)")) == expected
    assert len(grammar.matcher()._program.masks._of_state) == 1


def test_a_forced_run_has_one_budget_for_all_its_tokens(byte_vocabulary, monkeypatch):
    grammar = GrammarCompiler(byte_vocabulary).structural_tag(whole(seq(regex("[ab]" + "cd" * 100), token(48))))
    matcher = grammar.matcher()
    assert matcher.accept(ord("a"))
    monkeypatch.setattr("structgen_grammars.backends.parses.automaton.MAX_PARSE_STEPS", 2000)
    with pytest.raises(GrammarLimitError, match="too many ways"):
        matcher.forced_tokens()


@pytest.mark.parametrize("format_", [THOUGHT, fmt("any_text", max_chars=5), value_of(ADD) | {"excludes": ["x"]}])
def test_xgrammar_as_the_back_end_refuses_them(compiler_for, format_):
    with pytest.raises(UnsupportedSchemaError, match="back end"):
        compiler_for("xgrammar").structural_tag(whole(format_))
