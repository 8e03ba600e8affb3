"""The final check: where it runs, what it may cost, and what stands when it cannot decide."""

import asyncio
import json
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from structgen.engine.inflight.sample import Sample
from structgen.engine.verdict import judge as judging
from structgen.engine.verdict.finding import Finding, Question
from structgen.engine.verdict.lane import Lane
from structgen_grammars import Constraint, Lowered
from structgen_grammars.schema.validator import Validator

BACKTRACKS = {"items": {"pattern": "^(?:(a|aa)+(?=b)b|a+c)$"}}
HARD = "a" * 40 + "c"


@pytest.fixture(scope="module")
def judge():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(judging, "LANE_CPU_S", (0.1, 0.2))
        judge = judging.Judge(None, None)
    yield judge
    judge.close()


def verdicts(judge, schema, *outputs):
    """Each output is a value, and whether its grammar ended it."""
    text = json.dumps(schema)
    lowered, samples = Lowered(text, Constraint("json_schema", text), "llguidance", b""), []
    for value, is_proved in outputs:
        samples.append(sample := Sample(0, "", ""))
        sample.prepared = SimpleNamespace(lowered=lowered, source=None, item=SimpleNamespace(return_fields=False))
        sample.output = SimpleNamespace(text=json.dumps(value), is_proved=is_proved, steered=False)
    asyncio.run(judge.judge(samples, Counter()))
    return [sample.verdict["valid"] for sample in samples]


@pytest.mark.parametrize("schema", [{"maxLength": 1}, {"pattern": "^a$"}])
def test_a_decided_verdict_stands_whatever_the_masks_said(judge, schema):
    assert verdicts(judge, schema, ("a", False), ("bb", True)) == [True, False]


def test_the_masks_word_stands_where_the_validator_gives_up(judge):
    assert verdicts(judge, {"not": {"not": BACKTRACKS}}, ([HARD], True), ([HARD], False)) == [True, False]


def test_a_batch_overruns_each_lane_once_and_the_lanes_go_on(judge, monkeypatch):
    asked, ask = [], Lane.ask
    monkeypatch.setattr(Lane, "ask", lambda lane, question: asked.append(lane) or ask(lane, question))
    slow = {"items": {"pattern": "(?=.*[A-Z])(?=.*[0-9])x"}}
    value = ["A1" + "b" * 40_000 + "xA1"] * 50
    assert verdicts(judge, slow, *[(value, True), (value, False)] * 10) == [True, False] * 10
    assert len(asked) == len(set(asked)) == 2
    assert verdicts(judge, {"pattern": "^a$"}, ("b", True)) == [False]


def test_a_killed_process_is_replaced_and_closing_ends_it():
    lane, before = Lane(5), set(psutil.Process().children(recursive=True))
    question = Question('{"x-verbatim": true}', '"b"', "a b", wants_spans=True)
    assert lane.ask(question) == Finding(True, {"": (2, 3)})
    [parent] = set(psutil.Process().children()) - before
    parent.children()[0].kill()
    assert lane.ask(question) == Finding(True, {"": (2, 3)})
    lane.close()
    assert set(psutil.Process().children()) <= before
    assert lane.ask(question) is None


@pytest.mark.parametrize("keyword", ["$ref", "\\u0024ref", "patternProperties", "uniqueItems", "unevaluatedItems"])
def test_only_a_plain_schema_is_checked_in_this_process(keyword):
    assert judging._is_cheap(Question('{"type": "object"}', "{}"))
    assert not judging._is_cheap(Question(f'{{"{keyword}": 1}}', "{}"))


@pytest.mark.parametrize(
    ("schema", "text", "verdict"),
    [
        (BACKTRACKS, json.dumps([HARD]), None),
        (BACKTRACKS, '["x"]', False),
        (BACKTRACKS, f'["{HARD}"', False),
        ({"type": "integer"}, "1" * 5000, None),
        ({}, "[" * 3000 + "]" * 3000, None),
        ({}, '{"a": 1, "a": 1}', False),
    ],
    ids=["gave up", "mismatch", "cut off", "long integer", "deep", "repeated key"],
)
def test_the_validator_says_when_it_cannot_tell(schema, text, verdict):
    assert Validator(json.dumps(schema)).verdict(text) is verdict
