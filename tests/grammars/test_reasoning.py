"""Constraints that begin after a marker."""

import json

import pytest

from structgen_grammars import Constraint
from tests.grammars.driving import admits, after, allowed, tokens_of

SCHEMA = json.dumps({"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]})


@pytest.mark.parametrize(("backend", "marker"), [("auto", "</think>"), ("auto", "[/THINK]"), ("xgrammar", "</think>")])
def test_the_marker_may_be_one_token_or_many(compiler_for, backend, marker):
    grammar = compiler_for(backend).compile(Constraint("json_schema", SCHEMA, after=marker))
    assert admits(grammar, "<think>", 'Is it {"b"}? 猫\n', marker, '{"a": 1}')
    assert admits(grammar, "Hm" + marker[:4], marker[4:], '\n\n{"a": 1}')
    assert not admits(grammar, marker, "Hm")
    assert not admits(grammar, marker, "\n" * 5, '{"a": 1}')
    assert grammar.check(f'Hm{marker}\n{{"a": 1}}')
    assert not grammar.check('{"a": 1}') and not grammar.check(f"{marker}{{}}")


def test_the_marker_may_be_fused_with_the_first_brace(compiler):
    (fused,) = tokens_of(compiler.vocabulary, "}{")
    matcher = after(compiler.compile(Constraint("json_schema", SCHEMA, after="{end}")), "Hm {end")
    assert fused in allowed(matcher) and matcher.accept(fused)
    assert b"".join(map(compiler.vocabulary.token_bytes, matcher.accept_forced())) == b'"a":'


def test_thinking_cannot_end_the_output_or_pick_padding(compiler):
    matcher = after(compiler.compile(Constraint("json_schema", SCHEMA, after="</think>")), '{"a": 1}')
    assert not matcher.is_complete() and not matcher.accept(2)
    assert len(allowed(matcher)) > 49_000 and not any(map(compiler.vocabulary.is_special, allowed(matcher)))


@pytest.mark.parametrize(
    ("kind", "text"), [("regex", r"\(+x\)+"), ("choice", '["((x))", "y"]'), ("ebnf", 'root ::= "(" root ")" | "x"')]
)
def test_every_kind_can_follow_a_marker(compiler, kind, text):
    grammar = compiler.compile(Constraint(kind, text, after="</think>"))
    assert admits(grammar, "z", "</think>", "\n", "((x))")
    assert grammar.check("z</think>((x))") and not grammar.check("((x))") and not grammar.check("</think>z")
