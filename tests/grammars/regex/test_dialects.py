"""Assertions in both dialects, and the syntax that each takes over from others."""

import contextlib
import itertools
import json
import random
import re
import warnings

import jsonschema_rs
import pytest
from pydantic_core import SchemaError, SchemaValidator

from structgen.engine.inflight.stops.nfa import StopPatternError, build_nfa
from structgen_grammars import Constraint, GrammarCompiler, GrammarError, GrammarLimitError, UnsatisfiableSchemaError
from structgen_grammars.check.trial import Trial, run_trial
from structgen_grammars.regex import charsets, ecma
from structgen_grammars.regex.assertions import language
from structgen_grammars.regex.automata import Automata
from structgen_grammars.schema.limits import Budget
from structgen_grammars.schema.validator import Validator
from tests.grammars.driving import admits, allowed, random_text

PLAIN = ["a", "b", " ", r"\n", ".", "[ab]", "[^a]", r"\w", r"\W", "^", "$", r"\b", r"\B", r"\A", "(?m:^)", "(?m:$)"]
PYTHON = [*PLAIN, r"\Z", "(?<=a)", "(?<![ab] )", r"(?<=\ba)", "(?<!a(?=b))", "(?<=^.)", r"(?a:\b)", "(?s:.)", "(?i:A)"]
RUST = [*PLAIN, r"\z", r"\b{start}", r"\b{end-half}", "(?i)B", "(?s).", r"\pL", r"\x{61}", "[[:^alpha:]]", r"[\w--a]"]
RUST += ["[[a-z]&&[^b]]", "[[ab]~~[b ]]", "(?x) a #\n", "(?P<n>a)", r"[^\W]", r"\p{Latin}", "a{1, 2}"]


def texts_of(alphabet):
    return ["".join(chars) for size in range(4) for chars in itertools.product(alphabet, repeat=size)]


def random_pattern(rng, atoms, groups, size):
    if size == 1:
        return rng.choice(atoms)
    cut = rng.randrange(1, size)
    left, right = (random_pattern(rng, atoms, groups, part) for part in (cut, size - cut))
    count = rng.choice(["*", "+", "?", "{2}", "{0,2}"])
    return rng.choice(
        [left + right, f"({left}|{right})", f"({left}{right}){count}", *(g % left + right for g in groups)]
    )


def matched(pattern, texts):
    """By the compiled form, with which the final check must agree."""
    regex, automata = language(pattern), Automata(Budget())
    found = [text for text in texts if automata.matches(regex, text)]
    check = Validator(json.dumps({"pattern": pattern}))
    assert [text for text in texts if check.accepts(json.dumps(text))] == found, pattern
    return found


@pytest.fixture(scope="module")
def by_byte(byte_vocabulary):
    return GrammarCompiler(byte_vocabulary)


def assert_agrees_with_re(by_byte, pattern, texts, rng):
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    try:
        grammar = by_byte.regex(pattern)
    except UnsatisfiableSchemaError:
        assert not expected, pattern
        return
    assert [text for text in texts if grammar.check(text)] == expected, pattern
    text = random_text(grammar, rng, 20)
    assert text is None or re.fullmatch(pattern, text), pattern


def test_a_regex_with_assertions_agrees_with_re(by_byte, seed=0, count=30):
    rng, texts = random.Random(seed), texts_of("aé \n")
    for _ in range(count):
        pattern = random_pattern(rng, PYTHON, ["(?=%s)", "(?!%s)", "(?:%s).*"], rng.randint(2, 6))
        assert_agrees_with_re(by_byte, pattern, texts, rng)


def test_a_regex_that_opens_by_barring_text_agrees_with_re(by_byte, seed=0, count=30):
    rng, texts = random.Random(seed), texts_of("aé \n")
    for _ in range(count):
        barred = random_pattern(rng, [*PYTHON, ".*"], ["(?=%s)", "(?:%s).*"], rng.randint(1, 4))
        rest = random_pattern(rng, [".*", ".{1,2}", r"\w", r"\n", "[^a]", "a", "(?!a)"], [], rng.randint(1, 3))
        pattern = rng.choice([f"(?!{barred}){rest}", f"((?!{barred}).)*"])
        assert_agrees_with_re(by_byte, pattern, texts, rng)


def test_barred_words_stand_beside_a_long_repeat(by_byte):
    constraint = Constraint("regex", r"(?i)^(?!.*\b(bad|evil)\b).{3,1000}$", after="</think>")
    texts = {"badge " * 20: True, "ébad": True, "so BAD": False, "Evil!": False, "ab": False}
    assert {text: admits(by_byte.compile(constraint), "bad</think>" + text) for text in texts} == texts
    report = run_trial(constraint, Trial(num_outputs=1), "auto")
    assert report["passed"] and report["example"]


def test_barred_text_is_avoided_within_a_budget(by_byte):
    matcher = by_byte.regex(r"(?!.*é\.)é.{0,999}\.").budget_matcher(5)
    assert all(map(matcher.accept, "é".encode()))
    assert ord("b") in allowed(matcher) and ord(".") not in allowed(matcher)
    assert matcher.vouches_for(0xC3) and not matcher.vouches_for(0xE2)


def test_a_python_pattern_agrees_with_re(seed=0, count=20):
    rng, texts = random.Random(seed), [text for text in texts_of("ab \n") if text and text[-1] != "\n"]
    atoms = [atom for atom in PYTHON if atom != "$"]
    for _ in range(count):
        pattern = random_pattern(rng, atoms, ["(?=%s)", "(?!%s)"], rng.randint(2, 5))
        assert matched(pattern, texts) == [text for text in texts if re.search(pattern, text)], pattern


def test_a_rust_pattern_agrees_with_pydantic(seed=0, count=20):
    """Exactly on ASCII. Beyond it, Pydantic takes all that is written."""
    rng, texts = random.Random(seed), texts_of("abé \n")
    for _ in range(count):
        pattern = "(?U)" + random_pattern(rng, RUST, [], rng.randint(1, 5))
        try:
            takes = SchemaValidator({"type": "str", "pattern": pattern}).isinstance_python
        except SchemaError:  # A name is used twice.
            continue
        found = matched(pattern, texts)
        assert found == [text for text in texts if takes(text) and (text.isascii() or text in found)], pattern


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("(?i)^[a-z]{3}$", ["USD", "usd"], ["US", "\u0131\u0131\u0131"]),
        ("^a(?i)b|c$", ["aB", "C"], ["Ab"]),
        ("(?i)^[^k]$", ["a"], ["K", "\u212a"]),
        (r"(?u)^\w\d$", ["é٣"], ["-1"]),
        (r"\A\W\D\z", ["-a"], ["éa", "-٣"]),
        (r"^\W\D$", ["é٣"], ["a-"]),
        (r"^\N{DIGIT ONE}\U00000041\101\a(?#why)b{,2}\Z", ["1AA\a", "1AA\abb"], ["1AA\abbb"]),
        (r"^\p{Greek}\PL\p{Script=Han}$", ["λ1猫"], ["a1猫"]),
        ("^[[:alpha:]_-]+$", ["a_B-"], ["a]", ":"]),
        ("^[a-z&&[^aeiou]]$", ["b"], ["a", "&", "b]"]),
        (r"^[\w.&&\D]$", ["a", "."], ["1", "&"]),
        ("^[^]]$", ["a"], ["]", "a]"]),
        (r"^[+--][[][!&&*][^[\]]$", [",[&a"], [".[&a"]),
        ("^[[a-z]*]$", ["[a]"], ["a"]),
        (r"\<b\>", ["<b>"], ["b"]),
        (r"^\<a[\>]\\<\>$", ["<a>\\<>"], ["a>\\<"]),
        ("^[a-z](?:[a-z]|-(?=[a-z])){0,38}$", ["a-b", "a" * 39], ["a--b", "a-", "a" * 40]),
    ],
)
def test_patterns(by_byte, pattern, good, bad):
    grammar = by_byte.json_schema({"type": "string", "pattern": pattern})
    assert [text for text in good + bad if admits(grammar, json.dumps(text, ensure_ascii=False))] == good
    assert matched(pattern, good + bad) == good


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("[:digit:]", "inside a class"),
        ("[[:digits:]]", "not a POSIX class"),
        ("[a-z&&b-d]", "set operation"),
        (r"[\w--.]", "set operation"),
        ("a++", "possessive"),
        ("(?P<n>a)(?P=n)", "back-references"),
        ("(?x)[a b]", "space in a class"),
        (r"\x{110000}", "no character"),
    ],
)
def test_a_pattern_in_doubt_is_refused(by_byte, pattern, cause):
    with pytest.raises(GrammarError, match=cause):
        by_byte.json_schema({"type": "string", "pattern": pattern})


def test_an_odd_class_is_read_as_by_rust_or_else_as_plain_characters(seed=0, count=150):
    pieces = ["a", "a-z", "0-9", "&&", "--", "~~", "&", "-", "~", "+", ".", "_", r"\-"]
    rng, texts = random.Random(seed), list("ab0&-~+,._")
    for _ in range(count):
        members = rng.choices(pieces, k=rng.randint(1, 3))
        nested = rng.choice(["", "", "&&[^b]", "--[a]", "~~[.b]"])
        pattern = f"^[{''.join(members)}{nested}]$"
        with contextlib.suppress(GrammarError, SchemaError):
            found, rust = matched(pattern, texts), SchemaValidator({"type": "str", "pattern": pattern})
            if found != list(filter(rust.isinstance_python, texts)):
                with warnings.catch_warnings(action="ignore"):
                    assert not nested and found == list(filter(re.compile(pattern).search, texts)), pattern


@pytest.mark.parametrize("pattern", ["[a-z&&[^b]]", r"[\w--_]", "[a-c~~b]", "[[a-c][x-z]]", "[:alpha:]", "[[:no:]]"])
def test_python_refuses_set_syntax(by_byte, pattern):
    with pytest.raises(GrammarError, match=r"set operation|POSIX"):
        by_byte.regex(pattern)
    with pytest.raises(StopPatternError, match=r"set operation|POSIX"):
        build_nfa([pattern])


@pytest.mark.parametrize("pattern", [r"\p{L}", r"[^\p{Ll}]", r"\P{Han}"])
def test_a_property_is_the_validators(pattern):
    chars = ecma.parse(pattern).root.items[0].items[0].ranges
    inside, outside = ("".join(map(chr, charsets.codes(part))) for part in (chars, charsets.invert(chars)))
    assert jsonschema_rs.is_valid({"pattern": f"^{pattern}+$"}, inside)
    assert not jsonschema_rs.is_valid({"pattern": pattern}, outside)


def test_too_large_an_automaton_is_refused(by_byte):
    with pytest.raises(GrammarLimitError, match="too large an automaton"):
        by_byte.regex(r"[ab]{1,500}(?<!b)")
