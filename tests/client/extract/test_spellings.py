"""Spellings that are easily misread, and schemas whose rewriting is easily got wrong."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from structgen import Document, InputError
from tests.client.extract.test_converting import extract, holding
from tests.client.fake_server import allows, document_of, in_turn, reply, writing

STRING = {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@pytest.mark.parametrize(
    ("kind", "marked", "locale", "expected", "is_doubtful"),
    [
        (int, "«2.000» Stück", None, "2000", True),
        (int, "«2.000» Stück", "de", "2000", False),
        (Decimal, "Refund «(1,234.50)»", None, "-1234.50", True),
        (Decimal, "Refund («1,234.50»)", None, "1234.50", True),
        (Decimal, "Saldo «1.234,50-»", None, "-1234.50", False),
        (Decimal, "«10.50»-12.50", None, "10.50", False),
        (Decimal, "10.50–«12.50»", None, "12.50", False),
        (Decimal, "«–12.50»", None, "-12.50", False),
        (Decimal, "«-Rs. 500»", None, "-500", False),
        (Decimal, "Um 14.30 Uhr. Betrag «1.500 €»", None, "1500", True),
        (Decimal, "Vom 25.12. Betrag «1.500 €», dazu 2,50", None, "1500", False),
        (Decimal, "Coffee....«4.50»", None, "4.50", False),
        (Decimal, "«١٢٣٫٤٥٦»", None, "123.456", False),
        (Decimal, "«１，２３４»円", "ja", "1234", False),
        (Decimal, "We raised «$1.5M».", None, "1500000", False),
        (Decimal, "We raised «$1.5»M.", None, "1.5", True),
        (Decimal, "A loss of «-£2bn»", None, "-2000000000", False),
        (Decimal, "Umsatz «1,5 Mio. €»", None, "1500000", False),
        (int, "Some «2.5 Million» users", None, "2500000", False),
        (Decimal, "«₹2 lakh»", "en-IN", "200000", False),
        (Decimal, "A cable of «1.5»M", None, "1.5", False),
        (Decimal, "Soap «$4.50» T", None, "4.50", False),
        (Decimal, "Balance «250.00» CR", None, "250.00", True),
        (time, "«2:30\u202fPM»", None, "14:30:00", False),
        (time, "«2:30\u00a0p. m.»", None, "14:30:00", False),
        (time, "«오후 2:30»", None, "14:30:00", False),
        (time, "«下午3:30»", None, "15:30:00", False),
        (time, "下午3:30-«5:00»", None, "17:00:00", False),
        (time, "«3:30 م»", "ar", "15:30:00", False),
        (time, "«2:30»-4:30 pm", None, "14:30:00", False),
        (time, "«11:30» to 1:30 pm", None, "11:30:00", False),
        (time, "«12:30» am Bahnhof", None, "12:30:00", True),
        (time, "«12:30» am Bahnhof", "de", "12:30:00", False),
        (time, "«12:30 am» Monday", None, "00:30:00", False),
        (time, "«14:30 GMT +2»", None, "14:30:00+02:00", False),
        (time, "«09:00:00»-11:00:00", None, "09:00:00", False),
        (time, "09:00:00-«11:00:00»", None, "11:00:00", False),
        (time, "Time:«14:30»", None, "14:30:00", False),
        (time, "«14:30 IST»", None, "14:30:00", True),
        (time, "«14:30 IST»", "en-IN", "14:30:00+05:30", False),
        (datetime, "«2024-03-05T14:30+01:00»", None, "2024-03-05 14:30:00+01:00", False),
        (datetime, "«2024-03-05T14:30-05:00»", None, "2024-03-05 14:30:00-05:00", False),
        (date, "DOB «03/14/65»", None, "1965-03-14", True),
        (date, "«14/03/18» 10:02", None, "2018-03-14", False),
        (date, "«5 May 24» at 9:00", None, "2024-05-05", False),
        (date, "On «3 March 12» guests came", None, "2012-03-03", True),
        (date, "«05/03/24»", "en-CA", "2024-03-05", True),
        (date, "01.02.2024-«05.02.2024»", None, "2024-02-05", False),
        (date, "«5 Mar '24»", None, "2024-03-05", False),
        (date, "«5 de marzo del 2024»", None, "2024-03-05", False),
        (date, "«5 मार्च 2024»", "hi", "2024-03-05", False),
        (date, "«5 มี.ค. 2567»", "th", "2024-03-05", False),
        (timedelta, "«1 1/2 hours»", None, "1:30:00", False),
        (timedelta, "«1½ hours»", None, "1:30:00", False),
        (timedelta, "«1h30»", None, "1:30:00", False),
    ],
)
def test_the_value_of_a_quote(kind, marked, locale, expected, is_doubtful):
    before, quote, after = marked.replace("»", "«").split("«")
    result, _ = extract(before + quote + after, holding(kind), {"it": " ".join(quote.split())}, locale=locale)
    assert (str(result.value.it), "doubtful" in result.fields[0]) == (expected, is_doubtful)
    assert result.fields[0]["source_span"] == [len(before), len(before + quote)]


@pytest.mark.parametrize(
    ("kind", "text", "quote"),
    [(date, "March 5, 10 people", "March 5, 10"), (date, "5 May 10 am", "5 May 10"), (float, "INV-2024", "-2024")],
)
def test_what_is_no_such_value_is_not_offered(kind, text, quote):
    _, (body,) = extract(text, holding(kind | None), {"it": None})
    assert not allows(body, {"it": quote})


@pytest.mark.parametrize(
    ("text", "written", "confidence", "expected", "other"),
    [
        ("Refund (1,234.50)", "-1234.50", 0.9, -1234.5, None),
        ("You withdrew $1,200.00", "-1200.00", 0.3, -1200, 1200),
        ("Total $1,234.50", "123450", 0.9, 123450, 1234.5),
        ("Milch 1,25 l", "125", 0.9, 125, 1.25),
        ("TOTAL 38.60", "3860", 0.9, 3860, 38.6),
        ("TOTAL 38.60", "3860", 0.3, 38.6, 3860),
    ],
)
def test_a_sign_or_a_sure_number_is_never_changed(text, written, confidence, expected, other):
    result, _ = extract(text, holding(float), writing(f'{{"it": {written}}}', confidence=confidence))
    (report,) = result.fields
    assert (result.value.it, "doubtful" in report) == (expected, True)
    assert [one["value"] for one in report.get("alternatives", [])] == ([other] if other else [])


@pytest.mark.parametrize("document", ["at 14:30 IST", Document("a scan", [b"\x89PNG"])])
def test_a_zone_that_the_document_may_hold_can_be_written(document):
    assert str(extract(document, holding(time), {"it": "14:30:00+05:30"})[0].value.it) == "14:30:00+05:30"


@pytest.mark.parametrize(
    ("kind", "first", "quote", "expected"),
    [(date, "12/25/2018", "01/02/2019", date(2019, 1, 2)), (float, "7,50", "1.234", 1234)],
)
def test_the_whole_document_settles_a_chunks_spelling(kind, first, quote, expected):
    def answer(body):
        return reply({"it": quote if quote in document_of(body) else None})

    text = f"First {first} here. {'Nothing is said here. ' * 60}Then {quote} here."
    result, bodies = extract(text, holding(kind | None), answer, chunk_tokens=100)
    assert (result.value.it, result.confidence, len(bodies) > 1) == (expected, 1, True)


def test_a_quote_is_offered_only_where_it_would_be_converted():
    day = {"type": "string", "format": "date"}
    schema = record(it={"oneOf": [record(t={"const": "a"}, v=day), record(t={"const": "b"}, v=STRING)]}, on=day)
    result, (body,) = extract("3 March 2024", schema, {"it": {"t": "a", "v": "2024-03-03"}, "on": "3 March 2024"})
    assert result.value == {"it": {"t": "a", "v": "2024-03-03"}, "on": "2024-03-03"}
    assert not allows(body, {"it": {"t": "a", "v": "3 March 2024"}, "on": "3 March 2024"})
    assert "x-structgen" not in json.dumps(body)


@pytest.mark.parametrize(("label", "shown"), [("1,000.00", '"1,000.00"'), ("", "null"), ("12 EUR", "12")])
def test_a_decimal_label_may_be_spelt_freely(label, shown):
    _, (body,) = extract("5", holding(Decimal | None), {"it": 5}, examples=[("paid 1,000.00", {"it": label})])
    assert body["messages"][1]["content"] == f'{{"it": {shown}}}'


@pytest.mark.parametrize(
    ("more", "parameters", "extra"),
    [({}, {}, {}), ({"additionalProperties": STRING}, {}, {"note": "x"}), ({}, {"extra_keys": True}, {"note": "x"})],
)
def test_an_example_has_only_keys_that_the_model_may_write(more, parameters, extra):
    schema, examples = {"properties": {"a": STRING, "b": STRING}, **more}, [("t", {"a": "t", "note": "x"})]
    _, (body,) = extract("t", schema, {"a": "t", "b": None}, examples=examples, sampling_params=parameters)
    assert json.loads(body["messages"][1]["content"]) == {"a": "t", "b": None, **extra}


@pytest.mark.parametrize(
    ("given", "shown"), [({"t": "b"}, {"t": "b", "y": None, "z": None}), ({"en": "x"}, {"en": "x"})]
)
def test_an_example_is_filled_in_as_its_own_branch_of_a_union(given, shown):
    a = record(t={"const": "a"}, x={"type": ["string", "null"]})
    b = {"properties": {"t": {"const": "b"}, "y": STRING, "z": STRING}, "required": ["t"]}
    schema = {"anyOf": [a, b, record(ref=STRING), {"additionalProperties": STRING}]}
    _, (body,) = extract("a", schema, shown, examples=[("b", given)])
    assert json.loads(body["messages"][1]["content"]) == shown


class Cat(BaseModel):
    kind: Literal["cat", "kitten"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize("kind", [Dog, Annotated[Cat | Dog, Field(discriminator="kind")]])
def test_a_tag_with_a_default_is_always_written(kind):
    result, (body,) = extract("a dog", holding(kind), {"it": {"kind": "dog"}})
    assert result.value.it == Dog() and not allows(body, {"it": {"kind": None}})


@pytest.mark.parametrize(("written", "expected"), [([], []), (None, ["cheese"])])
def test_an_empty_list_is_not_its_default(written, expected):
    pizza = create_model("Pizza", toppings=(list[str], ["cheese"]))
    assert extract("no toppings please", pizza, {"toppings": written})[0].value.toppings == expected


@pytest.mark.parametrize("names", [{"type": "array", "items": STRING}, {"$ref": "#/$defs/names"}])
def test_only_the_list_that_looped_is_bounded(names):
    schema = record(people=names, towns=names) | {"$defs": {"names": {"type": "array", "items": STRING}}}
    cut = reply('{"people": ["Ann", "Bob"], "towns": ["Oslo", "Oslo", "Oslo", "Oslo", "Os', finish="length")
    value = {"people": ["Ann", "Bob"], "towns": ["Oslo"]}
    _, (_, again) = extract("Ann and Bob went to Oslo", schema, in_turn(cut, reply(value)))
    assert allows(again, value) and not allows(again, value | {"towns": ["Oslo", "Oslo"]})


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_a_wrong_example_is_placed_though_references_double_at_each_level(keyword):
    levels = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(20)}
    schema = record(it={"$ref": "#/$defs/d0"}) | {"$defs": levels | {"d20": STRING}}
    with pytest.raises(InputError, match="example 1 does not fit the schema at /it: "):
        extract("a", schema, {}, examples=[("a", {"it": 1})])
