"""Merging the records of a long document's chunks, by where their values stand."""

import json
import random
import re

import jsonschema
import pytest
from jsonpointer import resolve_pointer

from structgen.client.extract.merging import merge
from structgen.client.extract.replies import result_of
from structgen.client.extract.schemas import Schema
from tests.client.fake_server import FakeServer, document_of, reply


def merged(marked, *records, schema=None):
    """Merge records of the chunks that `<` and `>` mark. A record is JSON data or text, or a tuple of `reply`'s."""
    document = re.sub("[<>]", "", marked)
    starts, ends = ([len(re.sub("[<>]", "", marked[: m.start()])) for m in re.finditer(mark, marked)] for mark in "<>")
    replies = (reply(*record) if isinstance(record, tuple) else reply(record) for record in records)
    parts = {span: result_of(one, 0) for span, one in zip(zip(starts, ends, strict=True), replies, strict=True)}
    result = merge(parts, Schema(schema or {}), document)
    jsonschema.validate(result.value, schema or {})
    for report in result.fields:
        assert json.loads(result.text[slice(*report["span"])]) == resolve_pointer(result.value, report["pointer"])
    return result


def quoted(value, confidence, **spans):
    return value, confidence, "stop", {"/" + name.strip("_").replace("_", "/"): span for name, span in spans.items()}


@pytest.mark.parametrize("spans", ["each mention's", "the first mention's", "none"])
@pytest.mark.parametrize("item", ["Coffee", 4.5, {"what": "Coffee", "price": 4.5, "kind": "drink"}, ["Coffee", 4.5]])
def test_sixty_equal_charges_are_sixty_items(connect, item, spans):
    inner = {dict: "/what", list: "/0"}.get(type(item), "")

    def answer(body):
        found = [match.span() for match in re.finditer("4,50" if item == 4.5 else "Coffee", document_of(body))]
        places = {"each mention's": found, "the first mention's": found[:1] * len(found), "none": []}[spans]
        return reply([item] * len(found), source_spans={f"/{n}{inner}": span for n, span in enumerate(places)})

    server = FakeServer(answer)
    result = connect(server).extract("Coffee at the station, 4,50 EUR\n" * 60, {"type": "array"}, chunk_tokens=60)
    assert sum(text.count("Coffee") for text in server.documents) > 65
    assert result.value == [item] * 60


def test_equal_items_are_one_only_where_they_are_one_mention():
    assert merged("<1 2 <2> 3> <-> <3 1>", [1, 2, 2], [2, 3], [], [3, 1]).value == [1, 2, 2, 3, 3, 1]
    marked = "<Paris and <Paris> and Paris>"
    first, second, third = (quoted(["Paris"], 1, _0=(start, start + 5)) for start in (0, 10, 20))
    assert [len(merged(marked, *pair).value) for pair in ((second, second), (first, second), (second, third))] == [
        1,
        2,
        2,
    ]


def test_a_plain_string_that_is_listed_once_may_be_any_of_its_mentions():
    assert merged("<Tea Room. <Green\ntea> and cake>", ["green tea", "tea"], ["Green Tea", "tea"]).value == [
        "green tea",
        "tea",
    ]


def test_a_string_inside_a_word_is_no_mention():
    assert merged("<Refused, <nothing> came of it>", ["no"], ["no"]).value == ["no", "no"]
    assert merged("<他去了<北京和>上海>", ["北京"], ["北京", "上海"]).value == ["北京", "上海"]


def test_items_with_no_known_place_survive():
    assert merged("<a <b> <c> d>", *[[{"paid": True}] * 2] * 3).value == [{"paid": True}] * 6


@pytest.mark.parametrize("has_spans", [False, True])
def test_a_mention_that_a_chunk_cuts_is_one_item_and_is_taken_whole(has_spans):
    def names(name, start, confidence):
        span = {"all_0": (start, start + len(name)), "one": (start, start + len(name))}
        return quoted({"all": [name], "one": name}, confidence, **(span if has_spans else {}))

    whole, piece = names("R. J. Seifert", 3, 0.4), names("J. Seifert Enterprises", 6, 0.9)
    result = merged("<By R. <J. Seifert Enterprises.> More.>", whole, piece)
    assert result.value == {"all": ["R. J. Seifert"], "one": "R. J. Seifert"}
    result = merged("<By <R. J.> Seifert.>", names("R. J.", 3, 0.9), whole)
    assert result.value == {"all": ["R. J. Seifert"], "one": "R. J. Seifert"} and result.confidence == 0.4


def test_an_item_that_a_chunk_cuts_is_completed_by_the_next():
    first = [{"what": "Tea", "price": 3, "tags": ["hot"]}, {"what": "Cake", "price": 3, "tags": ["sweet"]}]
    second = [{"what": "Cake", "price": 5, "tags": ["sweet", "big"]}]
    assert merged("<Tea 3. <Cake> 5.>", (first, 0.9), (second, 0.5)).value == [first[0], second[0]]


def test_a_shared_heading_does_not_make_items_one():
    first = [{"day": "Monday", "what": "Tea"}]
    second = [{"day": "Monday", "what": "Cake"}]
    assert merged("<Bill. <Monday: Tea,> Cake.>", first, second).value == first + second


def test_an_inner_list_goes_on_over_chunks():
    orders = [{"id": "A7", "lines": ["nut", "bolt"]}], [{"id": None, "lines": ["bolt", "bolt", "pin"]}]
    last = [{"id": None, "lines": ["pin", "nut"]}, {"id": "B2", "lines": ["nut"]}]
    assert merged("<A7: nut, <bolt,> bolt, <pin,> nut. B2: nut>", *orders, last).value == [
        {"id": "A7", "lines": ["nut", "bolt", "bolt", "pin", "nut"]},
        {"id": "B2", "lines": ["nut"]},
    ]


def test_a_value_with_a_place_beats_a_surer_one_without():
    invented = {"day": "2024-01-01", "by": "Nobody"}, 0.99
    held = quoted({"day": "2024-03-03", "by": "Kim"}, 0.3, day=(9, 16))
    result = merged("<Terms.> <On 3 March, Kim.> <End.>", invented, held, invented)
    assert result.value == held[0] and result.fields[0]["source_span"] == [9, 16]


def test_converted_dates_and_amounts_are_merged_by_their_places(connect):
    def answer(body):
        text = document_of(body)
        day, confidence = ("3 March 2024", 0.3) if "3 March" in text else ("2001-01-01", 0.99)
        return reply({"day": day, "charges": ["1,234.50"] * text.count("1,234.50")}, confidence)

    fields = {"day": {"type": "string", "format": "date"}, "charges": {"type": "array", "items": {"type": "number"}}}
    half = "A charge of $1,234.50 was made.\n" * 30
    document = f"{half}Issued 3 March 2024.\n{half}"
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    result = connect(FakeServer(answer)).extract(document, schema, chunk_tokens=60)
    assert result.value == {"day": "2024-03-03", "charges": [1234.5] * 60} and result.text.count("1234.50") == 60
    assert len({tuple(report["source_span"]) for report in result.fields}) == 61


def test_a_value_beats_null_and_then_confidence_decides():
    first = {"a": None, "b": "unsure", "c": {"d": False}, "e": None}
    others = ({"a": None, "b": "sure", "c": {"d": None}}, 0.9), ({"a": 0, "b": "late"}, 0.1)
    result = merged("<x> <y> <z>", (first, 0.5), *others)
    assert result.value == {"a": 0, "b": "sure", "c": {"d": False}, "e": None}
    assert [report["confidence"] for report in result.fields] == [0.1, 0.9, 0.5, 0.5]


def test_a_value_that_merging_would_break_is_taken_whole():
    shapes = [{"properties": {name: {}}, "additionalProperties": False} for name in "rw"]
    schema = {"properties": {"point": {"maxItems": 2}, "shape": {"oneOf": shapes}}}
    first, second = {"point": [1, 2], "shape": {"r": 1}, "tags": [1]}, {"point": [3, 4], "shape": {"w": 1}, "tags": [2]}
    assert merged("<x> <y>", (first, 0.5), (second, 0.6), schema=schema).value == {**second, "tags": [1, 2]}


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"uniqueItems": True}, ["Kim", "Ghost", "Lee"]),
        ({"maxItems": 3}, ["Kim", "Kim", "Lee"]),
        ({"maxItems": 2, "uniqueItems": True}, ["Kim", "Lee"]),
        ({"maxItems": 2, "minItems": 2}, ["Kim", "Ghost"]),
        ({"maxItems": 2, "prefixItems": [{}, {}]}, ["Kim", "Ghost"]),
    ],
)
def test_a_list_keeps_what_its_schema_has_room_for(rules, expected):
    nullable = {"anyOf": [{"$ref": "#/$defs/names"}, {"type": "null"}]}
    schema = {"properties": {"7": nullable}, "$defs": {"names": {"type": "array", **rules}}}
    result = merged("<Kim.> <Kim, Lee.>", ({"7": ["Kim", "Ghost"]}, 0.9), ({"7": ["Kim", "Lee"]}, 0.5), schema=schema)
    assert result.value == {"7": expected}


def test_no_digit_is_lost():
    texts = "[1234.50, 0.12345678901234567890123]", "[0.12345678901234567890124, 1e99999999999999999999999]"
    parts = {(n, n + 1): result_of(reply(text), 0) for n, text in enumerate(texts)}
    assert merge(parts, Schema({}), "ab").text == f"{texts[0][:-1]}, {texts[1][1:]}"


@pytest.mark.parametrize("seed", range(150))
def test_a_reader_that_misses_nothing_gets_each_charge_once_wherever_the_cuts_fall(seed):
    dice = random.Random(seed)
    charges = [
        {"what": dice.choice(["Tea", "Cake"]), "price": dice.choice([3, 4.5])} for _ in range(dice.randint(5, 40))
    ]
    document = " ".join(f"{charge['what']} {charge['price']}" for charge in charges)
    words = [match.span() for match in re.finditer(r"\S+", document)]
    has_spans, parts, first, last = dice.random() < 0.5, {}, 0, 0
    while last < len(words):
        last = min(len(words), max(last + 1, first + dice.randint(4, 15)))
        seen, spans = [], {}
        for number in range(first // 2, (last + 1) // 2):
            places = {key: words[n] for n, key in enumerate(("what", "price"), 2 * number) if first <= n < last}
            spans |= {f"/{len(seen)}/{key}": place for key, place in places.items()}
            seen.append({key: value if key in places else None for key, value in charges[number].items()})
        part = parts[words[first][0], words[last - 1][1]] = result_of(
            reply(seen, dice.random(), source_spans=spans if has_spans else None), 0
        )
        for report in part.fields:
            report["word"] = spans.get(report["pointer"])  # A key that merging knows nothing of.
        first = last - dice.randint(1, 3)
    result = merge(parts, Schema({}), document)
    assert result.value == charges
    assert [report["word"] for report in result.fields] == words

    rules = dice.choice([{"uniqueItems": True}, {"maxItems": 9}, {"items": {"maxProperties": 2}, "maxItems": 20}])
    if all(jsonschema.Draft202012Validator(rules).is_valid(part.value) for part in parts.values()):
        result = merge(parts, Schema(rules), document)
        jsonschema.validate(result.value, rules)
        kept = list({str(charge): charge for charge in charges}.values()) if "uniqueItems" in rules else charges
        assert len(result.value) == min(len(kept), rules.get("maxItems", 99))
        for report in result.fields:
            assert document[slice(*report["word"])] == str(resolve_pointer(result.value, report["pointer"]))
