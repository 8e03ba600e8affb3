"""Strings that must be pieces of a source."""

import json
import random
import re

import pytest

from benchmarks.grammars.walks import Walker
from structgen_grammars import Constraint, GrammarError, InvalidSchemaError, UnsatisfiableSchemaError
from tests.grammars.matching.budget.drawing import least_budget
from tests.grammars.schema.texts import array_of, dumps, object_of, takes

VERBATIM = {"type": "string", "x-verbatim": True}
WORDS = {"type": "string", "x-verbatim": "words"}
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


@pytest.mark.parametrize("schema", [VERBATIM, WORDS])
@pytest.mark.parametrize(
    ("source", "piece", "is_piece"),
    [
        ("저는 서울에서 삽니다.", "서울", True),
        ("גר בחיפה", "חיפה", True),
        ("وبالقاهرة", "القاهرة", True),
        ("Give 250mg twice.", "250", True),
        ("Give 250mg twice.", "mg", True),
        ("RM38.60", "38.60", True),
        ("Give 250mg twice.", "25", False),
        ("Give 250mg twice.", "250m", False),
        ("٢٥٠ملغ", "٢٥", False),
        ("שָׁלוֹם", "ש", False),  # Its vowel marks belong to it.
        ("1\ufe0f\u20e3", "1", False),
    ],
)
def test_cuts_at_digits_and_particles(by_token, schema, source, piece, is_piece):
    grammar = by_token.json_schema(schema)
    assert takes(grammar, dumps(piece), source) == grammar.check(dumps(piece), source) == is_piece


@pytest.mark.parametrize(
    ("keywords", "source", "only"),
    [
        ({"enum": ["서울", "부산"]}, "저는 서울에서 삽니다.", "서울"),
        ({"pattern": "^[0-9]+$"}, "Give 250mg twice.", "250"),
        ({"x-verbatim": "words", "enum": ["a b", "a\nb", "b c"]}, "a\nb", "a b"),
        ({"allOf": [WORDS], "pattern": r"^\w\s+\w$"}, "a\nb  c d", "c d"),
    ],
)
def test_the_one_piece_that_fits_is_forced(by_byte, keywords, source, only):
    matcher = by_byte.json_schema(VERBATIM | keywords).matcher(source)
    assert bytes(matcher.forced_tokens()).decode() == dumps(only)


def test_words_cross_any_whitespace_and_keep_their_place(by_token):
    source = "To:\t\t Ann\r\n\r\n12  Mill\u00a0Road,\n   Eastwick\n"
    grammar = by_token.json_schema(object_of({"address": WORDS, "exact": VERBATIM}))
    value = {"address": "12 Mill Road, Eastwick", "exact": "Ann\r\n\r\n12"}
    assert takes(grammar, dumps(value), source) and grammar.check(dumps(value), source)
    slices = {pointer: source[slice(*span)] for pointer, span in grammar.source_spans(dumps(value), source).items()}
    assert slices == {"/address": "12  Mill\u00a0Road,\n   Eastwick", "/exact": value["exact"]}
    for wrong in ({"address": "Road,\n   Eastwick"}, {"address": "12  Mill"}, {"exact": "Ann 12"}):
        assert not takes(grammar, dumps(value | wrong), source) and not grammar.check(dumps(value | wrong), source)


def test_walks_over_words_give_their_slices_single_spaced(by_byte):
    source = " \ta  b\r\n\r\n猫\u3000\u3000c \u0301\x1f7 \n"
    grammar, rng = by_byte.json_schema(array_of(WORDS, minItems=3, maxItems=3)), random.Random(0)
    for _ in range(30):
        text = Walker(grammar.vocabulary).walk(grammar.matcher(source), rng)[1].decode()
        slices = [source[start:end] for start, end in grammar.source_spans(text, source).values()]
        assert [re.sub(r"\s+", " ", piece) for piece in slices] == json.loads(text)


def test_a_budget_is_kept_with_words(by_byte):
    grammar = by_byte.json_schema(WORDS | {"pattern": "^[a-z]+ [a-z]+$"})
    assert least_budget(grammar, "lengthy ab\n\n cd") == len('"ab cd"')


def test_words_that_no_source_could_give_and_unknown_kinds_are_refused(by_byte):
    with pytest.raises(UnsatisfiableSchemaError, match="no piece"):
        by_byte.json_schema(WORDS | {"pattern": "\n"})
    with pytest.raises(InvalidSchemaError, match='#/x-verbatim: x-verbatim must be true, false or "words", got "word"'):
        by_byte.json_schema({"x-verbatim": "word"})


def rows(keys, *values):
    return [dict(zip(keys.split(), row.split(), strict=True)) for row in values]


@pytest.mark.parametrize("leaf", [VERBATIM, WORDS])
@pytest.mark.parametrize(
    ("marked", "value"),
    [  # <N> stands before the mention of the output's Nth string.
        ("<0>Kim met <1>Lee. Later <2>Kim left.", ["Kim", "Lee", "Kim"]),
        ("Kim came. <0>Lee met <1>Kim.", ["Lee", "Kim"]),
        ("<1>Kim met <0>Lee.", ["Lee", "Kim"]),
        ("<0><1>Kim left.", ["Kim", "Kim"]),
        ("<0>New York and <1>York", ["New York", "York"]),
        ("A2 costs 2.50 for <0>2", ["2"]),
        ("<0><1>Kim met <2>Lee and <3>Kim.", {"first": "Kim", "all": ["Kim", "Lee", "Kim"]}),
        ("Net <0>9.00\nTotal <1>9.00", {"net": "9.00", "total": "9.00"}),
        ("<0>Tea  <1>2.50\nBun  2.50\n<2>Jam  <3>2.50", rows("name price", "Tea 2.50", "Jam 2.50")),
        ("<1>2.50 <0>Tea, <3>2.50 <2>Jam", rows("name price", "Tea 2.50", "Jam 2.50")),
        ("<2>Tea <3>2.50\n<0>Jam <1>2.50", rows("name price", "Jam 2.50", "Tea 2.50")),
        ("Kim has cake. Lee has tea. <0>Kim has <1>tea.", rows("who what", "Kim tea")),
        ("<0><2>Kim has <1>tea and <3>jam. <4>Kim has <5>ink.", rows("who what", "Kim tea", "Kim jam", "Kim ink")),
        ("<0>Ann\nAge 3\n<1>Rome\n<2>Bo\nAge 4\n<3>Rome", rows("name city", "Ann Rome", "Bo Rome")),
        ("Ann: red. <1>Bo: <0>red. <3>Cy: <2>red", [{"tags": ["red"], "a/b": name} for name in ("Bo", "Cy")]),
        ("".join(f"<{2 * n}>Fee <{2 * n + 1}>5.00\n" for n in range(60)), rows("what sum", *["Fee 5.00"] * 60)),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_each_string_is_placed_at_the_mention_that_was_meant(by_byte, leaf, marked, value):
    def without_marks(text):
        return re.sub(r"<\d+>", "", text)

    inner = {"$ref": "#"}
    grammar = by_byte.json_schema({"x-verbatim": leaf["x-verbatim"], "items": inner, "additionalProperties": inner})
    starts = {int(mark[1]): len(without_marks(marked[: mark.start()])) for mark in re.finditer(r"<(\d+)>", marked)}
    spans = grammar.source_spans(dumps(value), without_marks(marked))
    assert [start for start, _ in spans.values()] == [starts[number] for number in sorted(starts)]
