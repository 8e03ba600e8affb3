"""What the client does for a model that guesses, and leaves undone for one that does not."""

import json
import math

import pytest

from structgen import Client, TruncatedError
from tests.client.fake_server import FakeServer, allows, failure, in_turn, reply, writing

PARTS = ["bolt", "hex bolt", "nut", "spring", "washer"]
COLOURS = ["red", "blue", "green", "black", "white", "grey", "pink", "brown", "yellow"]
STRING = {"type": ["string", "null"]}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_of(items):
    return {"type": "array", "items": items}


def extract(text, schema, answer, guesses=True, leaning=None, **options):
    server = FakeServer(answer, guesses=guesses, leaning=leaning)
    with Client("http://fake", transport=server.transport) as client:
        return client.extract(text, schema, **options), server.bodies


def choosing(*tokens):
    """A reply made of tokens. One that was a choice is a dict of probabilities, whose first key was taken."""
    steps = [token if isinstance(token, dict) else {token: 1.0} for token in tokens]
    tops = [[[math.log(chance), hash(text), text] for text, chance in step.items()] for step in steps]
    answer = reply("".join(top[0][2] for top in tops), math.exp(sum(top[0][0] for top in tops)))
    answer["meta_info"] |= {"output_token_logprobs": [top[0] for top in tops], "output_top_logprobs": tops}
    return answer


def test_the_model_is_tested_once_for_many_documents(connect):
    server = FakeServer(writing({"part": "nut"}), guesses=True)
    client, schema = connect(server), record(part={"enum": PARTS})
    assert not any(result.error for result in client.extract_many(["a nut"] * 8, schema))
    client.extract("a nut", schema)
    assert (len(server.probes), len(server.bodies)) == (2, 9)


def test_a_test_that_fails_is_taken_again(connect):
    server = FakeServer(writing({"name": None}))
    handle, outages = server.handle, [failure(503)]
    server.transport.handler = lambda request: outages.pop() if outages else handle(request)
    results = list(connect(server, max_retries=0).extract_many(["a", "b"], record(name=STRING), concurrency=1))
    assert [bool(result.error) for result in results] == [True, False]


def test_a_list_holds_only_the_labels_that_the_text_names():
    schema = record(parts=list_of({"enum": PARTS}), colours=list_of({"enum": COLOURS}))
    result, (body,) = extract("Two Hex-Bolts and some washers.", schema, writing({"parts": ["hex bolt", "washer"]}))
    assert result.text == '{"parts": ["hex bolt", "washer"], "colours": []}'
    assert [report["pointer"] for report in result.fields] == ["/parts/0", "/parts/1", "/colours"]
    assert not any(allows(body, {"parts": parts}) for parts in (["bolt"], ["nut"], ["washer"] * 3))


def test_a_list_of_objects_is_bounded_by_the_mentions():
    line = record(count={"type": "integer"}, part={"enum": PARTS})
    _, (body,) = extract("3 nuts", list_of(line), writing([{"count": 3, "part": "nut"}]))
    assert not allows(body, [{"count": 3, "part": "nut"}] * 2)


def test_a_model_that_does_not_guess_is_left_alone():
    schema, value = record(parts=list_of({"enum": PARTS}), a=STRING, b=STRING), {"parts": ["nut"], "a": "x", "b": "x"}
    result, (body,) = extract("Something to screw on a bolt.", schema, writing(value, confidence=0.3), guesses=False)
    assert (result.value, result.confidence, body["sampling_params"]["json_schema"]) == (value, 0.3, schema)


def test_a_value_that_the_text_lacks_becomes_null_and_stays_in_sight():
    schema = record(name={"type": "string"}, town=STRING, friends=list_of({"type": "string"}))
    answer = writing({"name": "Bob", "town": "Paris", "friends": ["Lee", "Max"]}, confidence=0.5)
    result, _ = extract("Kim met Lee.", schema, answer)
    assert result.value == {"name": "Bob", "town": None, "friends": ["Lee"]}
    name, town, friend = result.fields
    assert name["confidence"] < friend["confidence"] == 0.5
    assert [other["value"] for other in town["alternatives"]] == ["Paris"]


def test_a_mention_fills_one_field():
    schema = record(name={"type": "string"}, near=STRING, seen=list_of({"type": "string"}))
    answer = writing({"name": "Kim", "near": "Kim", "seen": ["Lee"] * 3}, confidence=0.9)
    result, _ = extract("Kim, Lee, Lee.", schema, answer)
    assert result.value == {"name": "Kim", "near": None, "seen": ["Lee", "Lee"]}


def test_items_may_share_a_mention_but_each_needs_one_of_its_own():
    rows = [{"city": "Oslo", "who": who} for who in ("Kim", "Lee", "Lee")]
    result, _ = extract("In Oslo: Kim and Lee.", list_of(record(city=STRING, who=STRING)), writing(rows))
    assert result.value == rows[:2]


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("I was charged twice.", record(tags=list_of({"enum": ["billing", "shipping"]})), {"tags": ["billing"]}),
        ("Rot und blau.", list_of({"enum": COLOURS}), ["red", "blue"]),
        ("Awful. Nothing positive to say.", record(mood={"enum": ["positive", "negative"]}), {"mood": "negative"}),
        ("Send it to us in Berlin.", record(country={"enum": ["US", "IT", "DE"]}), {"country": "DE"}),
        (
            "Payments in EUR: 250, 310",
            list_of(record(sum={"type": "integer"}, unit={"enum": ["EUR", "USD"]})),
            [{"sum": 250, "unit": "EUR"}, {"sum": 310, "unit": "EUR"}],
        ),
        ("Bill and ship to Ann Lee.", record(bill=STRING, ship=STRING), {"bill": "Ann Lee", "ship": "Ann Lee"}),
        (
            "Ann and Bob both know Python.",
            list_of(record(name=STRING, skills=list_of({"type": "string"}))),
            [{"name": "Ann", "skills": ["Python"]}, {"name": "Bob", "skills": ["Python"]}],
        ),
        ("two teas and two cakes", list_of(record(n={"type": "integer"}, note=STRING)), [{"n": 2, "note": None}] * 2),
        ("door open", list_of(record(open={"type": "boolean"}, note=STRING)), [{"open": True, "note": None}]),
    ],
)
def test_a_value_that_the_model_is_certain_of_is_allowed_and_stays(text, schema, value):
    assert extract(text, schema, writing(value, confidence=0.99))[0].value == value


@pytest.mark.parametrize(("chance", "expected"), [(0.99, "high"), (0.6, "low")])
def test_a_named_label_gains_on_the_model_s_choice_and_is_not_certain_for_that(chance, expected):
    answer = choosing('"', {"high": chance, "low": 1 - chance}, '"')
    result, _ = extract("Disk space is low.", {"enum": ["low", "high"]}, lambda body: answer)
    assert result.value == expected and result.confidence < 0.95


def test_what_the_examples_show_is_not_pruned():
    schema = record(bill=STRING, ship=STRING, mood={"enum": ["glad", "sad", None]})
    example = ("Vile. Bill and ship to Bo.", {"bill": "Bo", "ship": "Bo", "mood": "sad"})
    value = {"bill": "Ann", "ship": "Ann", "mood": "glad"}
    assert extract("Hooray, all to Ann.", schema, writing(value, confidence=0.6), examples=[example])[0].value == value


def test_a_quote_from_inside_a_word_stays():
    answer = reply({"city": "서울"}, 0.5)
    answer["meta_info"]["fields"][0]["source_span"] = [0, 2]
    schema = record(city=STRING | {"x-verbatim": "words"})
    assert extract("서울에서 왔다", schema, in_turn(answer))[0].value == {"city": "서울"}


def test_an_empty_list_is_put_back_into_its_own_object_alone():
    schema = record(item=record(name=STRING, colours=list_of({"enum": COLOURS})), firm=record(name=STRING))
    schema["properties"]["part"] = {"enum": PARTS}
    answer = writing({"item": {"name": "Cap"}, "firm": {"name": "Acme"}, "part": "nut"})
    value = extract("Cap nut by Acme", schema, answer)[0].value
    assert value == {"item": {"name": "Cap", "colours": []}, "firm": {"name": "Acme"}, "part": "nut"}


def test_nothing_is_pruned_beside_an_image():
    result, _ = extract("A photo.", record(town=STRING), writing({"town": "Paris"}, confidence=0.5), images=[b"raw"])
    assert result.value == {"town": "Paris"}


@pytest.mark.parametrize(("chance", "expected"), [(0.999, "glad"), (0.85, None)])
def test_a_label_that_the_text_only_implies_must_beat_the_odds_of_an_empty_text(chance, expected):
    def mood(glad):
        return choosing('{"mood":', ' "', {"glad": glad, "sad": 1 - glad}, '"}')

    schema = record(mood={"enum": ["glad", "sad", None]})
    assert extract("Hooray.", schema, in_turn(mood(chance)), leaning=mood(0.8))[0].value == {"mood": expected}


def test_a_choice_among_many_labels_does_not_hang_on_their_order():
    labels = [f"topic {letter}{other}" for letter in "abcde" for other in "abcdefghijk"]
    first, second = (extract("Hello.", {"enum": one}, writing('"topic aa"'))[1][0] for one in (labels, labels[::-1]))
    assert first["messages"] == second["messages"]


def test_a_label_that_an_empty_text_gets_too_has_a_low_confidence():
    answer = choosing('"', {"low": 0.9, "mid": 0.05, "high": 0.05}, '"')
    result, _ = extract("Hello.", {"enum": ["low", "mid", "high"]}, lambda body: answer, leaning=answer)
    assert result.confidence == pytest.approx(1 / 3)


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_reports_the_likeliest_other_options(stream):
    schema = record(note={"type": "string"}, size={"enum": ["large", "small", "smart", None]})
    answer = choosing(
        '{"note": "',
        "é",
        '", "size":',
        {' "': 0.8, " null": 0.2},
        {"sma": 0.75, "la": 0.25},
        {"ll": 0.9, "rt": 0.1},
        '"}',
    )
    server = FakeServer(lambda body: answer)
    with Client("http://fake", transport=server.transport) as client:
        result = client.extract("é", schema, stream=stream)
        note, size = (list(result)[-1] if stream else result).fields
    assert "alternatives" not in note
    assert {other["value"]: round(other["probability"], 3) for other in size["alternatives"]} == {
        None: 0.2,
        "large": 0.2,
        "smart": 0.06,
    }


def test_a_doubted_amount_is_asked_for_again_by_itself():
    schema = record(shop={"type": "string"}, total={"type": "number", "description": "To pay"})
    answers = in_turn(reply({"shop": "Ames", "total": "12"}, 0.3), reply({"total": "38.60"}, 0.9))
    text = "Ames, 12 High St. Total 38.60"
    result, (first, second) = extract(text, schema, answers)
    assert (result.value, text[slice(*result.fields[1]["source_span"])]) == ({"shop": "Ames", "total": 38.6}, "38.60")
    assert (
        second["messages"][-1]["content"]
        == first["messages"][-1]["content"] + '\n\nGive only the field "total" (To pay).'
    )


def test_with_examples_an_invented_date_is_asked_for_again():
    schema, examples = record(day={"type": "string", "format": "date"}), [("On 1 May 2020", {"day": "2020-05-01"})]
    answers = in_turn(reply({"day": "0324-03-03"}, 0.1), reply({"day": "3 March 2024"}))
    assert extract("Sent 3 March 2024", schema, answers, examples=examples)[0].value == {"day": "2024-03-03"}


def test_a_second_look_that_does_not_fit_leaves_the_first_answer():
    answers = in_turn(reply({"total": "38.60"}, 0.3), failure(400))
    assert extract("Total 38.60", record(total={"type": "number"}), answers)[0].value == {"total": 38.6}


@pytest.mark.parametrize(("allowed_mass", "postcode"), [(0.001, "4051"), (0.9, None)])
def test_a_string_is_not_null_just_because_the_model_meant_a_bare_number(allowed_mass, postcode):
    town = "Basel Stadt"
    answers = in_turn(*(reply({"postcode": one, "town": town}, allowed_mass=allowed_mass) for one in (None, "4051")))
    result, bodies = extract(f"In 4051 {town}", record(postcode=STRING, town=STRING), answers)
    assert result.value == {"postcode": postcode, "town": town}
    assert allows(bodies[-1], {"postcode": None, "town": None}) == (postcode is None)
    assert allows(bodies[-1], {"postcode": "4051", "town": None})


@pytest.mark.parametrize(
    "second", [failure(400), reply({"postcode": " "}), reply({"postcode": "none"}, allowed_mass=0.001)]
)
def test_a_null_stays_where_the_text_has_no_such_string(second):
    answers = in_turn(reply({"postcode": None}, allowed_mass=0.001), second)
    assert extract("In Basel", record(postcode=STRING), answers)[0].value == {"postcode": None}


def cut_off(items):
    return reply(json.dumps({"names": items})[:-4], finish="length")


@pytest.mark.parametrize("guesses", [False, True])
def test_a_list_that_loops_is_ended_before_the_loop(guesses):
    schema, value = record(names=list_of({"type": "string"}), more=STRING), {"names": ["Kim", "Lee"], "more": None}
    result, (_, again) = extract("Kim met Lee.", schema, in_turn(cut_off(["Kim", "Lee"] * 4), reply(value)), guesses)
    assert result.value == value
    assert not allows(again, {"names": ["Kim", "Lee", "Kim"], "more": None})


def test_a_long_list_that_the_text_bears_out_is_no_loop():
    with pytest.raises(TruncatedError):
        extract("Kim " * 20, record(names=list_of({"type": "string"})), in_turn(cut_off(["Kim"] * 8)))


def test_a_value_that_the_mask_forced_is_flagged_for_review(command, server):
    server.answer = writing({"echo": "a"}, confidence=0.7, allowed_mass=0.002)
    command.write_input("a")
    assert command.run("--min-confidence", 0.1) == 0
    assert command.records()[0]["review"] is True


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("Total € 12", STRING, "€"),
        ("Total € 12", {"enum": ["$", "€", None]}, "€"),
        ("Tel (555) 123-4567", STRING, "5551234567"),
        ("IBAN DE89 3704 0044", STRING, "DE8937040044"),
        ("서울에서 왔다", STRING, "서울"),
        ("يعيش بالقاهرة", STRING, "القاهرة"),
        ("Priority 2", {"enum": [1, 2, None]}, 2),
    ],
)
def test_an_unsure_value_stays_where_the_text_has_it_in_other_words(text, kind, value):
    assert extract(text, record(it=kind), writing({"it": value}, confidence=0.25))[0].value == {"it": value}


@pytest.mark.parametrize(
    ("text", "right", "other"),
    [("Ship to Australia.", "Australia", "Austria"), ("To us in Bonn.", "DE", "US"), ("It's big.", "L", "S")],
)
def test_a_word_that_only_looks_like_a_label_does_not_name_it(text, right, other):
    answer = choosing('"', {right: 0.85, other: 0.15}, '"')
    result, _ = extract(text, {"enum": [other, right]}, lambda body: answer)
    assert result.value == right and result.confidence >= 0.85


def test_the_tag_of_a_union_is_not_changed_under_its_record():
    cat, dog = record(kind={"const": "cat"}, lives={"type": "integer"}), record(kind={"const": "dog"}, breed=STRING)
    answer = choosing('{"kind":', ' "', {"cat": 0.8, "dog": 0.2}, '", "lives": 9}')
    result, _ = extract("Tom chased a dog, with 9 lives.", {"oneOf": [cat, dog]}, in_turn(answer))
    assert result.value == {"kind": "cat", "lives": 9}


def test_a_choice_that_a_condition_rests_on_is_left_as_written():
    schema = record(kind={"enum": ["cat", "dog"]}) | {"not": {"properties": {"kind": {"const": "dog"}}}}
    answer, leaning = (choosing('{"kind":', ' "', {"cat": cat, "dog": 1 - cat}, '"}') for cat in (0.8, 0.95))
    assert extract("Tom purrs.", schema, lambda body: answer, leaning=leaning)[0].value == {"kind": "cat"}


def test_a_field_that_takes_labels_or_anything_may_hold_a_list():
    schema = record(it={"anyOf": [{"enum": ["a", "b"]}, {}]})
    assert extract("Hello.", schema, in_turn(choosing('{"it":', " [", "]}")))[0].value == {"it": []}
