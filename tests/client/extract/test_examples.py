"""Which worked examples a document is shown."""

import pytest

from structgen import InputError
from tests.client.fake_server import SCHEMA, FakeServer, count_tokens, reply

TEXTS = ["red apples and pears", "a blue whale", "green apples", "the red planet", "?!"]
EXAMPLES = [(text, {"echo": text}) for text in TEXTS]
QUOTED = {**SCHEMA, "properties": {"echo": {"type": "string", "x-verbatim": "words"}}}
MISQUOTES = [("Mill\nRoad", {"echo": "Mill Road"}), ("Mill Rd", {"echo": "Mill Road"}), ("mill", {"echo": "Mill"})]


def shown(body):
    return [message["content"].partition("Text: ")[2] for message in body["messages"][:-1:2]]


def answering():
    return FakeServer(lambda body: reply({"echo": "Mill"}))


def test_shots_are_the_nearest_examples_with_the_nearest_last(connect):
    server = answering()
    list(
        connect(server).extract_many(["Red apple", "whales", "..."], SCHEMA, examples=EXAMPLES, shots=2, concurrency=1)
    )
    first, second, third = map(shown, server.bodies)
    assert (first[-1], second[-1]) == (TEXTS[0], TEXTS[1])
    assert len(first) == len(second) == len(third) == 2


def test_without_shots_all_are_shown(connect):
    server = answering()
    connect(server).extract("a", SCHEMA, examples=EXAMPLES)
    assert shown(server.bodies[0]) == TEXTS


def test_shots_stay_within_the_context(connect):
    server = answering()
    server.context = 1000
    examples = [(f"{word} " + "filler " * 150, {"echo": word}) for word in ("ant", "bee", "cow", "dog", "elk")]
    connect(server).extract("cow", SCHEMA, examples=examples, shots=5, sampling_params={"max_new_tokens": 100})
    (body,) = server.bodies
    assert (len(shown(body)), shown(body)[-1][:3]) == (3, "cow")
    assert count_tokens(body["messages"]) <= 900


def test_a_fixed_example_that_is_no_quote_gets_a_warning(connect):
    server = answering()
    with pytest.warns(UserWarning, match=r"example [23] has a value at /echo") as caught:
        connect(server).extract("Mill", QUOTED, examples=MISQUOTES)
    assert (len(caught), len(shown(server.bodies[0]))) == (2, 3)


def test_shots_pass_over_such_examples_with_one_notice(connect):
    server = answering()
    with pytest.warns(UserWarning, match="2 of the 3 examples are passed over.*example 2, at /echo") as caught:
        connect(server).extract("Mill", QUOTED, examples=MISQUOTES, shots=3)
    assert (len(caught), shown(server.bodies[0])) == (1, ["Mill\nRoad"])


@pytest.mark.parametrize(
    ("options", "message"), [({"shots": 2}, "needs examples"), ({"shots": 0, "examples": EXAMPLES}, "1 or more")]
)
def test_shots_that_cannot_be_had_are_refused(connect, options, message):
    with pytest.raises(InputError, match=message):
        connect(answering()).extract("a", SCHEMA, **options)


def test_the_command_takes_shots_and_keeps_them_with_the_job(command, server, capsys, recwarn):
    command.write_schema(QUOTED)
    command.write_input({"text": text, "value": record} for text, record in [*MISQUOTES, *EXAMPLES])
    examples = (command.folder / "in.jsonl").rename(command.folder / "examples.jsonl")
    command.write_input(["whale"])
    assert command.run("--examples", examples, "--shots", 1) == 0
    assert shown(server.bodies[0]) == ["a blue whale"]
    assert (capsys.readouterr().err.count("passed over"), [w for w in recwarn if w.category is UserWarning]) == (1, [])
    assert command.run("--examples", examples, "--shots", 2) == 2
    assert "--shots was 1" in capsys.readouterr().err
