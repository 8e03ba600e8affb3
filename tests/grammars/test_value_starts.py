"""The guard of a schema inside a tag reads its value, and no other text that looks like one."""

import pytest

from structgen_grammars import GrammarCompiler
from tests.grammars.driving import admits

NUMBERS = {"type": "array", "items": {"type": "integer"}}


def value(schema):
    return {"type": "json_schema", "json_schema": schema}


def text(fixed):
    return {"type": "const_string", "value": fixed}


def regex(pattern):
    return {"type": "regex", "pattern": pattern}


LIST, SET = value(NUMBERS), value(NUMBERS | {"uniqueItems": True})
THOUGHT = {"type": "tag", "begin": "<t>", "content": {"type": "any_text"}, "end": "</t>"}
ANSWER = [THOUGHT, regex(r"\s{0,2}"), value({"type": "object"})]


@pytest.fixture(scope="module", params=["byte_vocabulary", "tokenizer"])
def any_compiler(request):
    return GrammarCompiler(request.getfixturevalue(request.param))


@pytest.mark.parametrize(
    ("elements", "good", "bad"),
    [
        (ANSWER, '<t>{"</t>{"a": 1}', '<t>{"</t>{"a": 1, "a": 2}'),
        (ANSWER, '<t>{"a": 1, "a": 2}</t>\n{}', '<t>{"a": "</t>\n{"a": 1, "a": 2}'),
        ([regex(r"\[ ?"), SET, text("]")], "[[1, 2]]", "[[1, 1]]"),
        ([text("f("), SET, text(")")], "f([1, 2])", "f([1, 1])"),
        ([SET, LIST], "[1][1, 1]", "[1, 1][1]"),
        ([text("x"), LIST, text("x"), SET], "x[1, 1]x[1]", "x[1]x[1, 1]"),
    ],
)
def test_the_guard_starts_where_the_value_does(any_compiler, elements, good, bad):
    grammar = any_compiler.structural_tag({"format": {"type": "sequence", "elements": elements}})
    assert admits(grammar, good) and grammar.check(good)
    assert not admits(grammar, bad) and not grammar.check(bad)


def test_a_fork_and_a_rollback_find_the_value_again(byte_vocabulary):
    grammar = GrammarCompiler(byte_vocabulary).structural_tag({"format": {"type": "sequence", "elements": ANSWER}})
    matcher = grammar.matcher()
    assert all(map(matcher.accept, b'<t>{"</t>{"a": 1, "a'))
    assert not matcher.fork().accept(ord('"'))
    matcher.rollback(len('</t>{"a": 1, "a'))
    assert all(map(matcher.accept, b'{"a": 1, "a": 2}</t>{"a": 1, "a'))
    assert not matcher.accept(ord('"'))
