"""What the caller is told of labels as people write them, and how held-out ones are scored."""

import unicodedata

import pytest

from structgen import Document, InputError
from structgen.client.batch.records import Record
from structgen.client.batch.scoring import Scores
from structgen.client.extract.schemas import Schema
from structgen.client.extract.spelling import Spelling
from structgen.training.exam import as_taught, by_declared_field
from structgen.training.labels import labels_of, usable
from tests.training.test_lessons import BILL, QUOTE, RIGHT, TEXT, record


@pytest.fixture
def check(teacher_of):
    def run(schema, *pairs, locale=None):
        told = []
        rows = usable(labels_of(pairs), Schema(schema), teacher_of(schema, locale), told.append)
        return [label.record for label, _ in rows], told

    return run


def test_a_document_gives_its_text():
    assert labels_of([(Document(TEXT), RIGHT)])[0].text == TEXT


@pytest.mark.parametrize(
    ("pair", "cause"), [((Document(TEXT, [b"png"]), RIGHT), "has images"), ((TEXT, object()), "not JSON data")]
)
def test_a_pair_that_is_no_label_is_named(pair, cause):
    with pytest.raises(InputError, match=f"label 2 .*{cause}"):
        labels_of([(TEXT, RIGHT), pair])


def test_a_misspelt_key_is_told_though_the_schema_is_open(check):
    schema = {"properties": {"goods": {"type": "array", "items": {"properties": {"name": QUOTE}}}}}
    _, told = check(schema, (TEXT, {"goods": [{"Name": "Mill"}], "a\nb": 1}))
    assert told == [f"label 1: {at} is left out: the schema has no such field" for at in (r"/a\nb", "/goods/*/Name")]


def test_an_unknown_key_in_a_list_is_told_once(check):
    schema = record(goods={"type": "array", "items": record(name=QUOTE)})
    _, told = check(schema, (TEXT, {"goods": [{"name": "Mill", "tip": 1}]}))
    assert told == ["label 1: /goods/0/tip is left out: the schema has no such field"]


@pytest.mark.parametrize(
    ("text", "label", "quote"),
    [
        (unicodedata.normalize("NFD", "At Café Zoë."), "Café Zoë", unicodedata.normalize("NFD", "Café Zoë")),
        ("At Café Zoë.", unicodedata.normalize("NFD", "Café Zoë"), "Café Zoë"),
        ("To 12 Mill Road,\r\nEastwick.", "12 Mill Road,\nEastwick", "12 Mill Road, Eastwick"),
        ("By Mill Bakery.", "Mill\u00a0Bakery ", "Mill Bakery"),
    ],
)
def test_a_quote_that_looks_like_its_text_is_taken(check, text, label, quote):
    assert check(record(shop=QUOTE), (text, {"shop": label})) == ([{"shop": quote}], [])


@pytest.mark.parametrize(
    ("change", "ending"),
    [
        ({"shop": "mill bakery"}, 'and the text has "Mill Bakery"'),
        ({"shop": "Mill Bak"}, "whole words, and cuts one"),
        ({"shop": "Old " * 200}, "and is not in the text"),
        ({"day": "2018/12/25"}, 'in the form "2024-03-25"'),
        ({"paid": "x" * 900}, 'is not one of "card" or "cash"'),
    ],
)
def test_a_message_ends_with_the_cause(check, change, ending):
    _, (message,) = check(BILL, (TEXT, RIGHT | change))
    assert message.endswith(ending)
    assert len(message) < 250


def test_rows_of_one_text_that_disagree_are_told(check):
    _, told = check(BILL, (TEXT, RIGHT), (TEXT, dict(reversed(RIGHT.items()))), (f"{TEXT} ", RIGHT | {"paid": "cash"}))
    assert told == ["label 3 has the text of label 1 and another record; both are used"]


@pytest.mark.parametrize(
    ("schema", "text", "value", "wrong", "right"),
    [
        ({"type": "string", "format": "date"}, "On 03/04/2018.", "2018-04-03", "en_US", "en_GB"),
        ({"type": "string", "format": "date"}, "On 03/04/2018.", "2018-03-04", "en_GB", "en_US"),
        ({"type": "number"}, "It weighs 1.250 kg.", 1250, None, "de_DE"),
    ],
)
def test_labels_that_need_another_locale_are_told(check, schema, text, value, wrong, right):
    _, (message,) = check(record(a=schema), (text, {"a": value}), locale=wrong)
    assert message.endswith(f"--locale {right.replace('_', '-')}.")
    assert check(record(a=schema), (text, {"a": value}), locale=right)[1] == []


def f1_of(schema, value, label):
    scores, root = Scores(Schema(schema)), Spelling(Schema(schema)).root
    scores.add(Record("row", value, [], None), as_taught(label, root))
    return by_declared_field(scores, root)


def test_a_maps_keys_stay_out_of_the_scores():
    prices = {"type": "object", "additionalProperties": {"type": "array", "items": record(net={"type": "number"})}}
    label = {"prices": {"Kim": [{"net": 1}], "Lee": [{"net": 2}]}}
    value = {"prices": {"Kim": [{"net": 1}], "Lee": [{"net": 3}]}}
    assert f1_of(record(prices=prices), value, label) == {"/prices/*/*/net": 0.5, "all fields": 0.5}


def test_a_value_for_a_key_that_the_label_leaves_out_is_a_false_find():
    schema = {"properties": {"shop": {"type": "string"}, "town": {"type": "string"}}}
    scores = f1_of(schema, {"shop": "Mill", "town": "Made up"}, {"shop": "Mill", "tip": 1})
    assert scores == {"/shop": 1, "/town": 0, "all fields": pytest.approx(2 / 3)}
