"""The lexer agrees with `json`, wherever the text is cut."""

import json
import random
from itertools import pairwise

import pytest
from jsonpointer import resolve_pointer

from structgen_grammars.jsontext.lexer import BETWEEN, ESCAPE, START, STRING, WORD, Lexer, lexemes_of
from structgen_grammars.jsontext.paths import after_lexeme, awaits_key, pointer_of
from structgen_grammars.jsontext.strings import split_string

CHARACTERS = 'ab1 "\\\\/~{}[]:,\n\x00é€😀'
SCALARS = [None, True, False, 0, -12, 10**30, 0.5, -1.5e-30, 1e22]


def random_string(rng):
    return "".join(rng.choices(CHARACTERS, k=rng.choice([0, 1, 3, 40])))


def random_value(rng, depth=3):
    match rng.randrange(4 if depth else 2):
        case 0:
            return rng.choice(SCALARS)
        case 1:
            return random_string(rng)
        case 2:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {random_string(rng): random_value(rng, depth - 1) for _ in range(rng.randrange(4))}


def random_texts(rng):
    for _ in range(300):
        value = random_value(rng)
        spacing = rng.choice([{}, {"separators": (",", ":")}, {"separators": (" ,\r", " :"), "indent": "\t"}])
        yield value, json.dumps(value, ensure_ascii=rng.random() < 0.5, **spacing)


def test_any_pieces_give_the_lexemes_of_the_whole():
    rng = random.Random(0)
    for value, text in random_texts(rng):
        data = text.encode() + b" "
        cuts = sorted(rng.choices(range(len(data)), k=rng.choice([0, 3, 2 * len(data)])))
        lexer, found = START, []
        for start, end in pairwise([0, *cuts, len(data)]):
            lexemes, lexer = lexer.feed(data[start:end])
            found += ((lexeme, start + begin, start + stop) for lexeme, begin, stop in lexemes)
            assert {lexer} == {START.feed(data[:end])[1]}
        assert lexer == START
        assert all(data[begin:end] == lexeme for lexeme, begin, end in found)
        assert json.loads(b"\n".join(lexeme for lexeme, _, _ in found)) == value
        assert [lexeme for lexeme, _, _ in found] == [lexeme for lexeme, _, _ in lexemes_of(text)]


def test_each_scalar_has_its_pointer_and_its_characters():
    for value, text in random_texts(random.Random(1)):
        path, text = (), 'é "' + text
        for lexeme, start, end in lexemes_of(text, 3):
            if lexeme not in b"{}[]:," and not awaits_key(path):
                assert json.loads(text[start:end]) == json.loads(lexeme) == resolve_pointer(value, pointer_of(path))
            path = after_lexeme(path, lexeme)
        assert path == ()


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_an_open_string_holds_its_whole_characters(ensure_ascii):
    spellings = [json.dumps(char, ensure_ascii=ensure_ascii)[1:-1].encode() for char in CHARACTERS]
    for count, spelling in enumerate(spellings):
        for cut in range(len(spelling)):
            assert split_string(b"".join(spellings[:count]) + spelling[:cut]) == (CHARACTERS[:count], spelling[:cut])


@pytest.mark.parametrize(
    ("data", "lexemes", "lexer"),
    [
        (b"[1, ", [b"[", b"1", b","], Lexer(BETWEEN, b"")),
        (b"[-1.5e", [b"["], Lexer(WORD, b"-1.5e")),
        (b'"a\\', [], Lexer(ESCAPE, b'"a\\')),
        (b'"a\\\\', [], Lexer(STRING, b'"a\\\\')),
        (b"12</a>", [b"12", b"<", b"/", b"a", b">"], START),
    ],
)
def test_unfinished_and_foreign_text(data, lexemes, lexer):
    found, after = START.feed(data)
    assert ([lexeme for lexeme, _, _ in found], after) == (lexemes, lexer)
