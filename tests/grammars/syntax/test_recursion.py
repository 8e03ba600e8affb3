"""Recursive grammars keep their texts when they are rewritten as loops and cut into lexemes."""

import itertools
import random

import pytest

from benchmarks.grammars.recursive_cases import CASES
from structgen_grammars import Constraint, GrammarCompiler, GrammarError
from structgen_grammars.backends.llguidance.program import LarkMatcher
from structgen_grammars.backends.llguidance.recursive_forcing import piles_up
from structgen_grammars.backends.llguidance.recursive_lexemes import cut_into_lexemes
from structgen_grammars.regex.tree import is_recursive
from structgen_grammars.syntax.ebnf import parse_ebnf
from tests.grammars.driving import admits, after, allowed

ALPHABET = "abéè"  # The last two begin with the same byte.
MAX_CHARS = 5
NAMES = ("root", "x", "y")
COUNTS = {"*": (0, MAX_CHARS), "+": (1, MAX_CHARS), "?": (0, 1), "{2}": (2, 2), "{1,40}": (1, MAX_CHARS)}


def joined(heads, tails):
    by_size = [[tail for tail in tails if len(tail) <= size] for size in range(MAX_CHARS + 1)]
    return {head + tail for head in heads for tail in by_size[MAX_CHARS - len(head)]}


def random_part(rng, depth):
    """A part's notation, and a function from the rules' short texts to its own."""
    kind = rng.choice(["text", "class", "rule"] + ["sequence", "sequence", "choice", "repeat", "repeat"] * bool(depth))
    if kind == "text":
        text = "".join(rng.choices(ALPHABET, [4, 4, 1, 1], k=rng.choice([0, 1, 1, 1, 2, 2, 3])))
        return f'"{text}"', lambda rules: {text}
    if kind == "class":
        chars = rng.sample(ALPHABET, rng.randint(1, 3))
        return f"[{''.join(chars)}]", lambda rules: set(chars)
    if kind == "rule":
        name = rng.choice(NAMES)
        return name, lambda rules: rules[name]
    if kind == "repeat":
        (item, texts_of), sign = random_part(rng, depth - 1), rng.choice(["*", "+", *COUNTS])
        least, most = COUNTS[sign]
        return f"({item}){sign}", lambda rules: set().union(
            *list(itertools.accumulate([texts_of(rules)] * most, joined, initial={""}))[least:]
        )
    items, parts = zip(*(random_part(rng, depth - 1) for _ in range(rng.randint(2, 3))), strict=True)
    if kind == "choice":
        return f"({' | '.join(items)})", lambda rules: set().union(*(part(rules) for part in parts))
    return " ".join(items), lambda rules: list(itertools.accumulate((part(rules) for part in parts), joined))[-1]


def random_grammar(rng):
    """A grammar, and its short texts by the definition: the least sets that the rules reproduce."""
    bodies = {name: [random_part(rng, rng.randint(1, 2)) for _ in range(2)] for name in NAMES}
    (left, opening), (right, closing), inner = random_part(rng, 1), random_part(rng, 1), rng.choice(NAMES)
    nested = (f"{left} {inner} {right}", lambda rules: joined(joined(opening(rules), rules[inner]), closing(rules)))
    bodies["root"][0] = nested
    rules, known = dict.fromkeys(NAMES, frozenset()), None
    while rules != known:
        known, rules = rules, {name: set().union(*(part(rules) for _, part in bodies[name])) for name in NAMES}
    return "\n".join(f"{name} ::= {' | '.join(text for text, _ in bodies[name])}" for name in NAMES), rules["root"]


def short_texts(matcher, text=""):
    """Every short text that the matcher takes, with no dead end on the way."""
    found = {text} if matcher.is_complete() else set()
    if len(text) <= 2:
        assert allowed(matcher), f"dead end after {text!r}"
    for char in ALPHABET if len(text) < MAX_CHARS else "":
        twin = matcher.fork()
        if all(map(twin.accept, char.encode())):
            found |= short_texts(twin, text + char)
    return found


def test_random_grammars_admit_just_their_texts(byte_vocabulary):
    compiler, compiled = GrammarCompiler(byte_vocabulary, backend="llguidance"), 0
    seeds = range(100)
    for seed in seeds:
        rules, texts = random_grammar(random.Random(seed))
        try:
            grammar = compiler.ebnf(rules)
        except GrammarError as error:
            assert "can never end" in str(error), rules
            continue
        assert short_texts(grammar.matcher()) == texts, rules
        compiled += 1
    assert compiled > len(seeds) * 0.7


@pytest.mark.parametrize("name", CASES)
def test_ordinary_grammars_match_and_are_cut_into_lexemes(byte_vocabulary, name):
    rules, text = CASES[name]
    grammar = GrammarCompiler(byte_vocabulary).ebnf(rules)
    assert grammar.check(text) and not grammar.check(text[:-1] + "\0")
    assert (cut_into_lexemes(parse_ebnf(rules)) is None) == (name == "c-glued")


@pytest.mark.parametrize(
    "rules",
    [
        'root ::= "a" "," root | "a"',
        'root ::= "a" rest\nrest ::= ("," root)?',
        'root ::= root "," root | "a"',
        'root ::= "a" ("," root)*',
        'root ::= pair | "a"\npair ::= root "," root',
    ],
)
def test_recursion_that_only_repeats_is_a_loop(byte_vocabulary, rules):
    assert not is_recursive(parse_ebnf(rules))
    assert GrammarCompiler(byte_vocabulary).ebnf(rules).check("a," * 3000 + "a")


def test_a_grammar_that_opens_with_space_keeps_its_lexemes_after_a_marker(byte_vocabulary):
    rules = 'root ::= " "* list\nlist ::= "(" ([a-z ]+ | list)* ")"'
    grammar = GrammarCompiler(byte_vocabulary).compile(Constraint("ebnf", rules, after="</t>"))
    assert isinstance(grammar.matcher(), LarkMatcher)
    assert grammar.check("(</t>\n     (a (b))") and not grammar.check("</t>\n\n\n\n\n()")


def test_prose_with_no_clear_end_is_still_matched(compiler):
    rules = 'root ::= "(" [^()]* "the end" [^()]* "(" root? ")" ")" | "(" [a-z ]* root [a-z ]* root ")" | [a-z ]'
    assert cut_into_lexemes(parse_ebnf(rules)) is None
    assert admits(compiler.ebnf(rules), "(It was not the end, said the end of it((a b c)))")


@pytest.mark.parametrize(
    ("rules", "piles"),
    [
        ('root ::= "(" root ")" | "a"', True),
        ('root ::= "(" root ")"? "))" | "a"', True),
        ('root ::= "<" inner | "a"\ninner ::= root "/>"', True),
        ('root ::= "(" root ("," root)* ")" | "a"', False),
        ('root ::= "[" list "]" | "a"\nlist ::= root ("," root)*', False),
        (CASES["json"].grammar, False),
    ],
)
def test_closing_text_that_grows_with_the_depth_is_found(rules, piles):
    assert piles_up(parse_ebnf(rules)) == piles


def test_closing_text_that_grows_with_the_depth_is_not_forced_in_one_go(byte_vocabulary):
    grammar = GrammarCompiler(byte_vocabulary).ebnf(f'root ::= "(" root "{")" * 1000}" | "a"')
    matcher = after(grammar, "(" * 2000 + "a")
    assert not matcher.forced_tokens() and allowed(matcher) == {ord(")")}
