import itertools
import random

import pytest

from structgen_grammars import (
    GrammarCompiler,
    GrammarError,
    GrammarLimitError,
    UnsatisfiableSchemaError,
    UnsupportedSchemaError,
)
from structgen_grammars.backends import load_xgrammar
from tests.grammars.driving import admits, after, allowed, random_text, tokens_of

ARITHMETIC = r"""
# Left recursion, a rule over several lines, and lexemes that run into one another.
root ::= sum
sum  ::= sum ws [+\-] ws term
       | term
term ::= [0-9]* [0-9] | "(" ws sum ws ")"
ws   ::= " "?
"""


@pytest.mark.parametrize("backend", ["auto", "xgrammar"])
def test_a_recursive_grammar(compiler_for, backend):
    grammar = compiler_for(backend).ebnf(ARITHMETIC)
    assert grammar.backend == {"auto": "llguidance"}.get(backend, backend)
    assert admits(grammar, "12 + ((3-45) - 6)")
    assert not any(admits(grammar, text) or grammar.check(text) for text in ("", "(1", "1 +", "1  + 2"))
    rng = random.Random(0)
    assert all(map(grammar.check, filter(None, (random_text(grammar, rng, 40) for _ in range(10)))))


@pytest.mark.parametrize("backend", ["xgrammar", "llguidance"])
def test_every_short_palindrome_and_nothing_else(byte_vocabulary, backend):
    grammar = GrammarCompiler(byte_vocabulary, backend=backend).ebnf('root ::= "a" root "a" | "b" root "b" | [ab] |')
    for text in ("".join(chars) for size in range(7) for chars in itertools.product("ab", repeat=size)):
        assert admits(grammar, text) == (text == text[::-1])


@pytest.mark.parametrize(
    ("rules", "good", "bad"),
    [
        (r'root ::= "\x41\u00e9\U0001F98A\n\"#\\"', ['Aé🦊\n"#\\'], ["A"]),
        (r"root ::= [^a-c\]] [x-] .", ["d-\n", "éx猫"], ["axx", "]xx", "dyx"]),
        ('root ::= "a"{2} "b"{1,2} ("c" "d"){2,}', ["aabcdcd", "aabbcdcdcd"], ["abcdcd", "aabbbcdcd", "aabcd"]),
        ('first-rule ::= "a"+\r\nroot ::= first-rule "ab" first-rule?', ["aab", "aaaba"], ["ab"]),
    ],
)
def test_the_notation(byte_vocabulary, backend, rules, good, bad):
    grammar = GrammarCompiler(byte_vocabulary, backend=backend).ebnf(rules)
    assert [text for text in good + bad if admits(grammar, text)] == good


def test_an_added_token_in_a_literal_may_be_written_as_that_token(compiler_for, backend):
    grammar = compiler_for(backend).ebnf('root ::= "<think>" [a-z]{1,3} "</think>"')
    assert admits(grammar, "<think>", "hm", "</think>")


@pytest.mark.parametrize(
    ("rules", "kind", "cause"),
    [
        ("root ::= missing", GrammarError, "line 1, column 10: the rule 'missing' is used but not defined"),
        ('start ::= "a"', GrammarError, "no rule named 'root'"),
        ('root ::= "a"\nroot ::= "b"', GrammarError, "line 2, column 1: the rule 'root' is defined twice"),
        ('root ::= "a', GrammarError, "string is not closed"),
        ('root ::= ("a"', GrammarError, r"expected '\)'"),
        ('root ::= "a")', GrammarError, "expected a rule"),
        ('root = "a"', GrammarError, "expected a rule .* or in Lark"),
        ('root ::= !"a"', GrammarError, "expected a token"),
        (r"root ::= [\d]", GrammarError, "not a known escape"),
        ("root ::= [z-a]", GrammarError, "wrong way round"),
        ('root ::= "a"{3,2}', GrammarError, "wrong way round"),
        ("root ::= []", GrammarError, "empty"),
        ('root ::= "a" root', UnsatisfiableSchemaError, "'root' can never end"),
        ('root ::= "a" | loop\nloop ::= "b" loop', GrammarError, "'loop' can never end"),
        (
            "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(40)) + 'r40 ::= "a"',
            GrammarLimitError,
            "limit of 100000",
        ),
        (
            "root ::= r0\n" + "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(600)) + 'r600 ::= "a"',
            GrammarLimitError,
            "limit of 1000",
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals_name_the_fault(compiler, rules, kind, cause):
    with pytest.raises(kind, match=cause):
        compiler.ebnf(rules)


def test_a_grammar_without_recursion_is_matched_as_a_regex(compiler):
    assert compiler.ebnf('root ::= "yes" | "no"').backend == "outlines"
    assert compiler.ebnf('root ::= text "."\ntext ::= [^.]{0,100000}').backend == "llguidance"


def test_outlines_refuses_recursion(compiler_for):
    with pytest.raises(UnsupportedSchemaError, match="cannot enforce recursion"):
        compiler_for("outlines").ebnf(ARITHMETIC)


def test_a_mask_that_takes_too_long_fails_its_output(compiler_for, monkeypatch):
    compiler = compiler_for("xgrammar")
    matcher = after(compiler.ebnf('root ::= "a" root "a"? | "a"'), "aaaa")
    assert matcher.accept(*tokens_of(compiler.vocabulary, "a"))
    monkeypatch.setattr(load_xgrammar(), "MAX_MASK_CPU_S", -1)
    with pytest.raises(GrammarLimitError, match="less ambiguous"):
        allowed(matcher)
