import itertools
import random
import re

import pytest

from structgen_grammars import (
    Constraint,
    GrammarCompiler,
    GrammarError,
    GrammarLimitError,
    UnsatisfiableSchemaError,
    UnsupportedSchemaError,
)
from tests.grammars.driving import admits, random_text

ATOMS = ["a", "b", "ab", "é", r"\n", ".", "[ab]", "[^a]", r"\s", r"[^\S\n]", "(?i:A)", "(?s:.)", r"[^\s\S]", ""]
TEXTS = ["".join(chars) for size in range(4) for chars in itertools.product("abé\n", repeat=size)]


def random_pattern(rng, size):
    if size == 1:
        return rng.choice(ATOMS)
    cut = rng.randrange(1, size)
    left, right = random_pattern(rng, cut), random_pattern(rng, size - cut)
    count = rng.choice(["*", "+", "?", "+?", "{2}", "{0,2}", "{2,}"])
    return rng.choice([left + right, f"({left}|{right})", f"({left}){count}{right}"])


@pytest.fixture
def bytewise(byte_vocabulary, backend):
    return GrammarCompiler(byte_vocabulary, backend=backend)


@pytest.mark.parametrize("backend", ["auto", "llguidance", "xgrammar", "outlines"])
def test_random_patterns_agree_with_re(bytewise):
    rng = random.Random(0)
    for _ in range(60):
        pattern = random_pattern(rng, rng.randint(1, 5))
        expected = [text for text in TEXTS if re.fullmatch(pattern, text)]
        try:
            grammar = bytewise.regex(pattern)
        except UnsatisfiableSchemaError:
            assert not expected
            continue
        assert [text for text in TEXTS if admits(grammar, text)] == expected, pattern
        for text in filter(None, (random_text(grammar, rng, 30) for _ in range(2))):
            assert re.fullmatch(pattern, text) and grammar.check(text), pattern


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("a|ab", ["a", "ab"], ["abb"]),
        ("^(yes|no)$", ["yes"], ["yes\n"]),
        (r"^a$|\Ab\Z", ["a", "b"], ["ab"]),
        (r"\d\D", ["1a"], ["٣a", "1٣"]),
        (r"[^\d]", ["a"], ["1", "٣"]),
        (r"\w\W", ["é-", "_ "], ["aé"]),
        (r"(?a)\w", ["a"], ["é"]),
        ("(?i)k[^b]", ["Ka", "\u212aa"], ["kB"]),
        (r"\p{Lu}[\p{Ll}_]", ["Éa", "A_"], ["aa", "AA"]),
        (r"\\p{2}", [r"\pp"], ["p"]),
        ("(?<year>20)[]/^-]", ["20]", "20/", "20-"], ["20a"]),
        ("(?x) a  b # comment", ["ab"], ["a b"]),
        ("[[:digit:]]{2}[+-[:^alnum:]]", ["12-", "12é"], ["d]]-", "120"]),
        (r"[\u{4e00}-\u{9fa5}]\x{41}\z", ["你A"], ["aA"]),
        ("(?!Sorry)[A-Za-z ]{1,20}", ["Sorr", "So sorry"], ["Sorry no"]),
        (r"(?:(?!ab).)*ab(\b \w+\b)*", ["aab", "ab é c"], ["abab", "ab "]),
        (r"(?!(?!(\B\A){2})(?<=^.)(?!\w)a)\W", ["-"], ["a"]),
        ("a{,2}x{y}", ["aax{y}"], ["aaax{y}"]),
        (r'\x00"\\🦊', ['\0"\\🦊'], [""]),
    ],
)
def test_the_dialect(bytewise, pattern, good, bad):
    grammar = bytewise.regex(pattern)
    assert [text for text in good + bad if admits(grammar, text)] == good
    assert [text for text in good + bad if grammar.check(text)] == good


@pytest.mark.parametrize(
    ("pattern", "kind", "cause"),
    [
        ("([a-z", GrammarError, "unterminated character set at position 1"),
        (r"\p{Nope}", GrammarError, "not a Unicode property"),
        ("a(?=b)", UnsatisfiableSchemaError, "no text"),
        (r"(a)\1", UnsupportedSchemaError, "backreference"),
        ("\ud800", UnsatisfiableSchemaError, "no text"),
        ("a{0,2000000}", GrammarLimitError, "limit of 1000000"),
        ("[xy]|z(a{1000}){1000}", GrammarLimitError, "limit of 100000"),
        ("(" * 2000 + "a" + ")" * 2000, GrammarLimitError, "nested"),
    ],
    ids=lambda value: str(value)[:20].encode("unicode_escape").decode(),
)
def test_refusals_name_the_fault(compiler, pattern, kind, cause):
    with pytest.raises(kind, match=cause):
        compiler.lower(Constraint("regex", pattern))


@pytest.mark.parametrize(
    ("pattern", "backend"),
    [
        ("positive|negative|neutral", "outlines"),
        (r"[A-Z]{3}-\d{4}(,\d+)*", "outlines"),
        ("[ab]*a[ab]{24}", "llguidance"),
        ("(a?b?)*a[ab]{24}", "llguidance"),
        ("[a-z ]{1,60}", "llguidance"),
        (".+", "llguidance"),
    ],
)
def test_a_table_is_built_only_where_it_stays_small(compiler, pattern, backend):
    assert compiler.regex(pattern).backend == backend


def test_choices_are_plain_text(bytewise):
    choices = ["a.*", "a", "", "(b|c)", "猫\n", '"\\']
    grammar = bytewise.choice(choices)
    assert {random_text(grammar, random.Random(seed)) for seed in range(80)} == set(choices)


def test_ten_thousand_choices(compiler):
    grammar = compiler.choice([f"item {number}" for number in range(0, 70_000, 7)])
    assert admits(grammar, "item 49") and not admits(grammar, "item 50")


@pytest.mark.parametrize("choices", [[], ["a", 1], "ab", ["\ud800"]], ids=ascii)
def test_bad_choices_are_refused(compiler, choices):
    with pytest.raises(GrammarError, match=r"list of|surrogate"):
        compiler.choice(choices)
