"""Strings that must be pieces of a source."""

import json
import random

import pytest

from benchmarks.grammars.walks import Walker
from structgen_grammars import Constraint, GrammarError, UnsatisfiableSchemaError
from tests.grammars.schema.texts import array_of, dumps, object_of, takes

VERBATIM = {"type": "string", "x-verbatim": True}
SOURCE = 'The category: a "black cat"\r\nnamed Zoë\\Ünal, 猫が好き 👩‍🔬🦊 the cat.'


@pytest.mark.parametrize(
    ("piece", "is_piece"),
    [
        *((piece, True) for piece in ("cat", '"black cat"\r\nnamed', "Zoë\\Ünal", "が好", "🦊", "👩‍🔬", SOURCE)),
        *((piece, False) for piece in ("", "categ", "he cat", "Zo", "nal", "dog", "cat black", "👩")),
    ],
)
def test_only_pieces_that_split_no_word_are_taken(by_token, piece, is_piece):
    grammar = by_token.json_schema(VERBATIM)
    assert takes(grammar, dumps(piece), SOURCE) == is_piece
    assert grammar.check(dumps(piece), SOURCE) == is_piece


def test_walks_give_pieces_and_their_spans(by_byte):
    schema = object_of({"a/b": {**VERBATIM, "maxLength": 6}, "all": array_of(VERBATIM, uniqueItems=True, minItems=3)})
    grammar, rng = by_byte.json_schema(schema), random.Random(0)
    for _ in range(10):
        outcome, data = Walker(grammar.vocabulary).walk(grammar.matcher(SOURCE), rng)
        value = json.loads(data)
        assert outcome == "finished" and grammar.check(data.decode(), SOURCE) and len(value["a/b"]) <= 6
        spans = grammar.source_spans(data.decode(), SOURCE)
        wanted = {"/a~1b": value["a/b"], **{f"/all/{index}": item for index, item in enumerate(value["all"])}}
        assert {pointer: SOURCE[start:end] for pointer, (start, end) in spans.items()} == wanted


def test_a_span_is_at_a_whole_word_and_only_for_verbatim_strings(by_byte):
    schema = object_of({"quote": {"anyOf": [{"$ref": "#/$defs/v"}, {"type": "null"}]}, "free": {"type": "string"}})
    grammar = by_byte.compile(Constraint("json_schema", dumps({**schema, "$defs": {"v": VERBATIM}}), after="</think>"))
    start = SOURCE.index('cat"')
    assert grammar.source_spans('hm</think>{"quote": "cat", "free": "cat"}', SOURCE) == {"/quote": (start, start + 3)}
    assert grammar.source_spans('</think>{"quote": null, "free": "cat"}', SOURCE) == {}


@pytest.mark.parametrize(
    ("keywords", "source"),
    [
        ({}, ""),
        ({}, "\ud800"),
        ({"maxLength": 3}, "lengthy"),
        ({"format": "date"}, SOURCE),
        ({"enum": ["dog"]}, SOURCE),
    ],
)
def test_a_source_without_a_fitting_piece_leaves_no_dead_end(by_byte, keywords, source):
    quote = {**VERBATIM, **keywords}
    nullable = by_byte.json_schema(object_of({"a": {"anyOf": [quote, {"type": "null"}]}, "b": quote}, required=["a"]))
    assert bytes(nullable.matcher(source).forced_tokens()) == b'{"a": null}'
    with pytest.raises(UnsatisfiableSchemaError, match="#/properties/a: no piece of the source"):
        by_byte.json_schema(object_of({"a": quote})).matcher(source)


def test_a_source_is_needed_and_each_matcher_keeps_its_own(by_byte):
    grammar = by_byte.json_schema(VERBATIM)
    assert grammar.lowered.needs_source
    with pytest.raises(GrammarError, match="no source"):
        grammar.matcher()
    first, second = grammar.matcher("one"), grammar.matcher("two")
    assert (bytes(first.forced_tokens()), bytes(second.forced_tokens())) == (b'"one"', b'"two"')


def test_a_long_source(by_token):
    rng = random.Random(0)
    source = " ".join(f"w{rng.randrange(3000)}" for _ in range(18_000)) + " due 2024-02-29."
    grammar = by_token.json_schema(object_of({"text": VERBATIM, "due": {**VERBATIM, "format": "date"}}))
    text = dumps({"text": " ".join(source.split()[9000:9008]), "due": "2024-02-29"})
    assert len(source) > 100_000 and takes(grammar, text, source)
    assert not takes(grammar, text.replace("02-29", "02-28"), source)
