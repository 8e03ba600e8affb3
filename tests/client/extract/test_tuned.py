"""Extracting with a tuned model."""

import pytest

from structgen import Client
from structgen.client.errors import InputError
from structgen.tuning import Tuning
from tests.client.fake_server import FakeServer, allows, in_turn, reply

DATE = {"type": "string", "format": "date"}
SCHEMA = {"type": "object", "properties": {"sent": DATE, "due": DATE}, "required": ["sent", "due"]}
TEXT = "Ref 7186. Sent 3 March 2024, to be paid in 30 days."


def extract(text, *answers, **options):
    server = FakeServer(in_turn(*answers))
    tuning = Tuning("fake", None, {}, SCHEMA, [], None, 2048, {}, [], "a" * 64)
    server.info = {"default_lora": "mine", "tunings": {"mine": tuning.to_json()}}
    with Client("http://fake", transport=server.transport) as client:
        return client.extract(text, SCHEMA, **options), server.bodies


def test_an_invented_date_gives_way_to_one_of_the_text_and_stays_unsure():
    first, second = {"sent": "0324-03-03", "due": "2024-04-02"}, {"sent": "3 March 2024", "due": "3 March 2024"}
    result, bodies = extract(TEXT, reply(first, confidence=0.2), reply(second))
    assert result.value == {"sent": "2024-03-03", "due": "2024-04-02"}
    assert bodies[0]["messages"] == bodies[1]["messages"]
    assert allows(bodies[1], second) and not allows(bodies[1], first)
    report = result.fields[0]
    assert TEXT[slice(*report["source_span"])] == "3 March 2024"
    assert report["confidence"] == pytest.approx(0.4) and "0324-03-03" in report["doubtful"]


@pytest.mark.parametrize(
    ("text", "due", "confidence"),
    [
        (TEXT, "2029-03-03", 0.2),
        (TEXT, "2064-03-03", 0.9),
        ("Sent 3 March 2024. The lease ends with the summer of 2064.", "2064-08-31", 0.2),
        ("Sent on the third of this month.", "0324-03-03", 0.2),
    ],
    ids=["near", "sure", "its year is in the text", "the text has no date"],
)
def test_a_date_that_may_have_been_worked_out_stays(text, due, confidence):
    result, bodies = extract(text, reply({"sent": "2024-03-03", "due": due}, confidence=confidence))
    assert (result.value["due"], len(bodies)) == (due, 1)


@pytest.mark.parametrize("options", [{"thinking_token_budget": 9}, {"chat_template_kwargs": {"enable_thinking": True}}])
def test_a_tuned_model_does_not_think(options):
    with pytest.raises(InputError, match="without thinking"):
        extract(TEXT, **options)
