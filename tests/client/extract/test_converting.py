"""Values that the model quotes as the text spells them, and that the client converts."""

import json
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AwareDatetime, BaseModel, Field, NaiveDatetime, create_model

from structgen import Client, InputError, RequestError
from structgen.client.extract.schemas import Schema
from tests.client.fake_server import FakeServer, allows, failure, in_turn, reply, writing


def extract(text, schema, answer, **options):
    server = FakeServer(answer if callable(answer) else writing(answer))
    with Client("http://fake", transport=server.transport) as client:
        return client.extract(text, schema, **options), server.bodies


def holding(kind):
    return create_model("Holder", it=(kind, ...))


@pytest.mark.parametrize(
    ("kind", "quote", "expected"),
    [
        (date, "25/12/2018", date(2018, 12, 25)),
        (date, "12/25/18", date(2018, 12, 25)),
        (date, "03.04.2024", date(2024, 4, 3)),
        (date, "3 March 2024", date(2024, 3, 3)),
        (date, "Sept. 3rd, 2024", date(2024, 9, 3)),
        (date, "1st day of May, 2009", date(2009, 5, 1)),
        (date, "05-MAR-18", date(2018, 3, 5)),
        (date, "5. März 2021", date(2021, 3, 5)),
        (date, "12 de enero de 2020", date(2020, 1, 12)),
        (date | None, "2024年3月3日", date(2024, 3, 3)),
        (time, "14:30", time(14, 30)),
        (time, "2.30 p.m.", time(14, 30)),
        (time, "14:30 UTC", time(14, 30, tzinfo=UTC)),
        (datetime, "3 March 2024 at 14:30", datetime(2024, 3, 3, 14, 30)),
        (NaiveDatetime, "9am on 25/12/2018", datetime(2018, 12, 25, 9)),
        (AwareDatetime, "3 March 2024, 3 pm EST", datetime(2024, 3, 3, 15, tzinfo=timezone(timedelta(hours=-5)))),
        (timedelta, "1 hour and 30 seconds", timedelta(seconds=3630)),
        (timedelta, "1.5 days", timedelta(hours=36)),
        (float, "38.60", 38.6),
        (float, "-2,50", -2.5),
        (float, "1 234,5", 1234.5),
        (int, "1,200", 1200),
        (int, "1.200", 1200),
        (Decimal, "$1,234.50", Decimal("1234.50")),
        (Decimal, "1.234,50 EUR", Decimal("1234.50")),
        (Decimal, "1,23,456.70", Decimal("123456.70")),
        (Decimal, "12'345'678'901'234'567'890.12", Decimal("12345678901234567890.12")),
    ],
)
def test_a_quote_is_converted_and_has_its_place(kind, quote, expected):
    text = f"\n It says {quote}, and no more."
    result, _ = extract(text, holding(kind), {"it": quote})
    assert (result.value.it, str(result.value.it)) == (expected, str(expected))
    (report,) = result.fields
    assert text[slice(*report["source_span"])] == quote
    assert json.loads(result.text[slice(*report["span"])]) == json.loads(result.text)["it"]
    assert "doubtful" not in report
    # A tuned model's file has this in place of the class.
    again, bodies = extract(text, Schema(holding(kind)).marked(), {"it": quote})
    assert (again.text, again.fields, len(bodies)) == (result.text, result.fields, 1)


@pytest.mark.parametrize(
    ("kind", "written", "expected"),
    [
        (int, "2", 2),
        (date, '"2024-03-04"', date(2024, 3, 4)),
        (time, '"12:00:00"', time(12)),
        (NaiveDatetime, '"2024-03-04T12:00:00"', datetime(2024, 3, 4, 12)),
        (timedelta, '"-P1Y2DT1H0.5S"', -timedelta(days=367, seconds=3600.5)),
        (Decimal, "0.1234567890123456789010", Decimal("0.1234567890123456789010")),
    ],
)
def test_a_value_may_still_be_worked_out(kind, written, expected):
    result, _ = extract("Two, at noon on the day after 3 March 2024.", holding(kind), f'{{"it": {written}}}')
    assert (result.value.it, str(result.value.it)) == (expected, str(expected))
    assert "source_span" not in result.fields[0]


def test_a_zone_cannot_be_invented():
    _, (body,) = extract("at 14:30", holding(time), {"it": "14:30"})
    assert not allows(body, {"it": "14:30:00Z"})
    assert "x-structgen" not in json.dumps(body)


def test_a_zone_that_only_the_schema_demands_is_doubtful():
    result, _ = extract("at 14:30", {"type": "string", "format": "time"}, '"14:30"')
    assert (result.value, result.confidence) == ("14:30:00Z", 0.5)
    assert "time zone" in result.fields[0]["doubtful"]


@pytest.mark.parametrize(("written", "place"), [("1234.5", "1.234,50"), ("123450", "1.234,50")])
def test_a_number_in_plain_figures_is_matched_to_its_mention(written, place):
    text = "Sum: 1.234,50 EUR"
    result, _ = extract(text, holding(Decimal), writing(f'{{"it": {written}}}', confidence=0.4))
    assert (str(result.value.it), text[slice(*result.fields[0]["source_span"])]) == ("1234.50", place)


@pytest.mark.parametrize(
    ("kind", "quote", "rest", "locale", "expected", "is_doubtful"),
    [
        (date, "03/04/2024", "", None, date(2024, 4, 3), True),
        (date, "03/04/2024", "", "en-US", date(2024, 3, 4), False),
        (date, "03/04/2024", "due 04/30/2024", "en_GB", date(2024, 4, 3), False),
        (date, "03/04/2024", "due 04/30/2024", None, date(2024, 3, 4), False),
        (date, "03/04/2024", "due 04/30/2024 or 30/04/2024", None, date(2024, 4, 3), True),
        (date, "24/04/03", "", "ja", date(2024, 4, 3), False),
        (float, "1,234", "", None, 1234, True),
        (float, "1,234", "", "de-DE", 1.234, False),
        (float, "1.234", "and 5,60", None, 1234, False),
    ],
)
def test_the_locale_or_the_text_settles_a_spelling(kind, quote, rest, locale, expected, is_doubtful):
    result, _ = extract(f"{quote} {rest}", holding(kind), {"it": quote}, locale=locale)
    assert (result.value.it, "doubtful" in result.fields[0]) == (expected, is_doubtful)
    assert result.confidence == (0.5 if is_doubtful else 1)


def test_an_unknown_locale_is_refused():
    with pytest.raises(InputError, match="such as en-GB, got 'british'"):
        extract("a", holding(date), {}, locale="british")


def test_only_quotes_of_allowed_values_are_offered():
    schema = holding(Annotated[float, Field(ge=10)])
    _, (body,) = extract("4.50 and 38.60 on 31/02/2024", schema, {"it": "38.60"})
    assert not allows(body, {"it": "4.50"})
    _, (body,) = extract("on 31/02/2024", holding(date | None), {"it": None})
    assert not allows(body, {"it": "31/02/2024"})


def test_a_string_stays_one_where_the_schema_takes_any():
    assert extract("38.60", holding(float | str), {"it": "38.60"})[0].value.it == "38.60"


def test_equal_quotes_in_a_list_have_successive_places():
    result, _ = extract("$4.50, $4.50", list[Decimal], ["4.50", "4.50"])
    assert [report["source_span"] for report in result.fields] == [[1, 5], [8, 12]]


def test_a_conversion_that_breaks_the_schema_is_asked_for_again_without_quotes():
    schema = {"allOf": [{"type": "number"}, {"maximum": 5}]}
    result, bodies = extract("4.50 or 38.60", schema, in_turn(reply('"38.60"'), reply("4.5")))
    assert (result.value, bodies[1]["sampling_params"]["json_schema"]) == (4.5, schema)


def test_a_refusal_is_of_the_schema_as_it_was_given():
    schema = {"properties": {"a": {"type": "strng"}}}

    def refuse(body):
        return failure(400, json.dumps(body["sampling_params"]["json_schema"]), kind="InvalidSchemaError")

    with pytest.raises(RequestError) as caught:
        extract("a", schema, refuse)
    assert json.loads(str(caught.value)) == schema


class Booking(BaseModel):
    name: str
    guests: int = 1
    note: str | None = None
    tags: list[str] = []
    room: str | None = "any"


def test_each_optional_field_is_decided_and_has_a_confidence():
    answer = writing({"name": "Kim", "guests": None, "note": None, "tags": [], "room": None}, confidence=0.7)
    result, (body,) = extract("Kim", Booking, answer)
    assert result.value == Booking(name="Kim")
    assert result.text == '{"name": "Kim", "note": null, "tags": []}'
    assert {report["pointer"][1:]: report["confidence"] for report in result.fields} == dict.fromkeys(
        Booking.model_fields, 0.7
    )
    assert not allows(body, {"name": "Kim"})


def test_examples_are_shown_as_the_model_should_write_them():
    class Sale(BaseModel):
        day: date
        total: Decimal
        tax: Decimal
        count: int = 1

    record = {"total": "1234.5", "day": "2018-12-25", "tax": "0.10"}
    answer = {"day": "2020-01-01", "total": 1, "tax": 1, "count": 1}
    _, (body,) = extract("a", Sale, answer, examples=[("25 Dec 2018: 1.234,50 EUR", record)])
    assert body["messages"][1]["content"] == '{"day": "25 Dec 2018", "total": "1.234,50", "tax": 0.10, "count": null}'


def test_the_command_takes_a_locale_and_keeps_it_with_the_job(command, server, capsys):
    server.answer = writing({"day": "03/04/2024"})
    command.write_schema({"properties": {"day": {"type": "string", "format": "date"}}})
    command.write_input(["on 03/04/2024"])
    assert command.run("--locale", "en-US") == command.run("--locale", "en_US") == 0
    assert command.records()[0]["value"] == {"day": "2024-03-04"}
    assert command.run("--locale", "en-GB") == 2
    assert "--locale was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("other", "expected", "is_doubtful"),
    [
        ("March 4, 2024", date(2024, 3, 4), False),
        ("the 3rd of April 2024", date(2024, 4, 3), False),
        ("9 May 2024 (5/9/24)", date(2024, 3, 4), False),
        ("March 5, 2024", date(2024, 4, 3), True),
        ("March 4, 2024, or 3 April 2024", date(2024, 4, 3), True),
        ("March 4, 2024 and 25/12/2024", date(2024, 4, 3), False),
    ],
)
def test_a_date_that_is_also_spelt_out_shows_which_is_the_month(other, expected, is_doubtful):
    result, _ = extract(f"Agreed on {other}. Signed 03/04/24.", holding(date), {"it": "03/04/24"})
    assert (result.value.it, "doubtful" in result.fields[0]) == (expected, is_doubtful)
