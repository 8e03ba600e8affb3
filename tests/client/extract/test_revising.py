"""How the text and the examples move the confidences of a model that guesses."""

import pytest

from structgen import Client
from tests.client.extract.test_guessing import PARTS, STRING, list_of, record
from tests.client.fake_server import FakeServer, in_turn, reply

DATED = record(day={"type": "string", "format": "date"})


def confidences(text, schema, *values, confidence=0.81, allowed_mass=1.0, **options):
    answers = in_turn(*(reply(value, confidence, allowed_mass=allowed_mass) for value in values))
    with Client("http://fake", transport=FakeServer(answers, guesses=True).transport) as client:
        return [round(report["confidence"], 2) for report in client.extract(text, schema, **options).fields]


def test_a_field_that_only_goes_on_where_the_last_one_ended_is_doubted():
    schema, value = record(firm={"type": "string"}, town={"type": "string"}), {"firm": "Ames Ltd", "town": "Leeds"}
    assert confidences("Ames Ltd is based in Leeds", schema, value) == [0.81, 0.81]
    assert confidences("Ames Ltd,\nLeeds", schema, value) == [0.81, 0.49]


def test_a_string_from_a_long_text_is_doubted_unless_there_are_examples():
    text, schema, value = "From Kim. " + "And so on. " * 40, record(name=STRING), {"name": "Kim"}
    assert confidences(text, schema, value) == [0.49]
    assert confidences(text, schema, value, examples=[("From Lee.", {"name": "Lee"})]) == [0.81]


@pytest.mark.parametrize("examples", [[], [("Total 2.50", {"total": 2.5})]])
def test_a_number_that_the_text_holds_gains(examples):
    assert confidences("Total 38.60", record(total={"type": "number"}), {"total": "38.60"}, examples=examples) == [0.9]


def test_a_string_that_is_written_more_often_than_the_text_has_it_counts_for_less():
    schema, value = record(bill=STRING, ship=STRING), {"bill": "Ann", "ship": "Ann"}
    assert confidences("All to Ann.", schema, value, confidence=0.98)[1] == 0.49
    assert confidences("Bills to Ann, and parcels to Ann.", schema, value, confidence=0.98) == [0.98, 0.98]
    shown = [("All to Bob.", {"bill": "Bob", "ship": "Bob"})]
    assert confidences("All to Ann.", schema, value, confidence=0.98, examples=shown)[1] == 0.98


def test_a_label_may_be_chosen_many_times():
    mark = {"enum": ["good", "bad"]}
    first, second = confidences(
        "All good.", record(food=mark, room=mark), {"food": "good", "room": "good"}, confidence=1
    )
    assert first == second == 1


def test_a_null_is_less_sure_the_surer_the_value_that_it_replaced():
    sure, unsure = (confidences("Hello.", record(town=STRING), {"town": "Rome"}, confidence=p) for p in (0.7, 0.1))
    assert sure < [0.6] < unsure


def test_a_null_string_is_doubted_for_text_that_no_value_rests_on():
    schema, value = record(name=STRING, town=STRING), {"name": "Kim", "town": None}
    assert confidences("Kim", schema, value)[1] == 0.81
    assert confidences("Kim has lived by the harbour of Bergen for the last eleven years.", schema, value)[1] < 0.7


def test_an_item_is_doubted_for_the_mentions_that_belong_to_another():
    schema = list_of(record(who=STRING, city=STRING, paid={"type": "boolean"}))
    rows = [{"who": who, "city": "Oslo", "paid": True} for who in ("Kim", "Lee")]
    assert confidences("Kim in Oslo, and Lee.", schema, rows) == [0.49] * 3 + [0.29] * 3


def test_several_objects_in_a_list_are_doubted_unless_there_are_examples():
    schema, rows = record(rows=list_of(record(who=STRING))), [{"who": "Kim"}, {"who": "Lee"}]
    assert confidences("Kim, Lee", schema, {"rows": rows[:1]}) == [0.81]
    assert confidences("Kim, Lee", schema, {"rows": rows}) == [0.49] * 2
    assert confidences("Kim, Lee", schema, {"rows": rows}, examples=[("Bob", {"rows": [{"who": "Bob"}]})]) == [0.81] * 2


def test_an_empty_list_of_labels_is_as_sure_as_the_values_that_hold_their_mentions():
    schema = record(wanted=list_of({"enum": PARTS}), unwanted=list_of({"enum": PARTS}))
    value = {"wanted": ["nut"], "unwanted": []}
    assert confidences("A nut.", schema, value, confidence=1)[1] == 0.9
    assert confidences("A nut.", schema, value, confidence=0.5)[1] == 0.7
    assert confidences("A nut, no bolt.", schema, value, confidence=1)[1] == 0.54
    assert confidences("A nut.", schema, value, confidence=1, allowed_mass=0.01)[1] == 0.1


@pytest.mark.parametrize(("town", "expected"), [("Bath", 0.9), ("York", 0.81), ("Ayr", 0.61), ("Bath and York", 0.49)])
def test_a_string_is_held_against_those_of_the_examples(town, expected):
    examples = [(f"In {one}", {"town": one}) for one in ("bath", "Oxford")]
    assert confidences(f"In {town}", record(town=STRING), {"town": town}, examples=examples) == [expected]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [(["2020-06-05"], 0.9), (["2020-05-06"], 0.41), (["2020-06-05", "2020-05-06"], 0.41), (["2021-01-01"], 0.41)],
)
def test_the_examples_may_show_that_the_day_is_first(labels, expected):
    examples = [("On 05/06/2020", {"day": label}) for label in labels]
    assert confidences("On 03/04/2024", DATED, {"day": "03/04/2024"}, examples=examples) == [expected]


def test_a_mended_date_has_a_middling_confidence():
    answers = in_turn(reply({"day": "0324-03-03"}, 0.001), reply({"day": "3 March 2024"}))
    with Client("http://fake", transport=FakeServer(answers, guesses=True).transport) as client:
        result = client.extract("Sent 3 March 2024", DATED, examples=[("On 1 May 2020", {"day": "2020-05-01"})])
    assert 0.3 < result.confidence <= 0.4 and "doubtful" in result.fields[0]


def test_examples_do_not_settle_a_century():
    examples = [("On 05/06/2020", {"day": "2020-06-05"})]
    assert confidences("On 03/04/65", DATED, {"day": "03/04/65"}, examples=examples) == [0.41]


@pytest.mark.parametrize(("text", "shown"), [("From Kim", "Margaret"), ("From Margaret", "")])
def test_a_string_neither_gains_for_being_only_in_an_example_nor_loses_by_an_empty_one(text, shown):
    schema, examples = record(name={"type": "string"}), [(f"From {shown}", {"name": shown})]
    assert confidences(text, schema, {"name": "Margaret"}, examples=examples) == [0.81]


def test_a_list_that_had_only_empty_items_is_surely_empty():
    schema = record(rows=list_of(record(who=STRING, city=STRING)))
    assert confidences("Hello", schema, {"rows": [{"who": None, "city": None}]}, confidence=0.99) == [0.95]


def test_items_may_share_a_heading_as_those_of_the_examples_do():
    def rows(currency, *names):
        return {"rows": [{"currency": currency, "name": name} for name in names]}

    schema = record(rows=list_of(record(currency=STRING, name=STRING)))
    examples = [("USD: pin, clip", rows("USD", "pin", "clip"))]
    assert confidences("EUR: nut, bolt", schema, rows("EUR", "nut", "bolt"), examples=examples) == [0.81] * 4


def test_an_empty_list_of_labels_that_are_judged_keeps_the_models_odds():
    schema = record(moods=list_of({"enum": ["angry", "happy"]}))
    assert confidences("Not good", schema, {"moods": []}, confidence=0.02) == [0.02]
