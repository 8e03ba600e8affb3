"""Our own cases, and a sample of the public sets, by the benchmark's rules."""

from itertools import islice
from pathlib import Path

import pytest

from benchmarks.grammars.cases import read_cases
from benchmarks.grammars.engines import Settings, Structgen
from benchmarks.grammars.scoring import Scorer

PITFALLS = list(read_cases(Path(__file__).with_name("pitfalls.jsonl")))


def score(compiler, cases, key_order, num_walks):
    engine = Structgen(compiler.vocabulary, Settings("flexible", key_order, True))
    scorer = Scorer(compiler.vocabulary, num_walks)
    return [scorer.score(engine, case) for case in cases]


def unsound(scores):
    return [found for found in scores if found.accepted_invalid or found.bad_walks]


@pytest.mark.parametrize("key_order", ["schema", "any"])
def test_every_pitfall_passes(by_token, key_order):
    scores = score(by_token, PITFALLS, key_order, num_walks=1)
    assert [found for found in scores if not found.passed] == []
    assert unsound(scores) == []


def test_the_json_schema_test_suite(by_byte, data_dir):
    scores = score(by_byte, read_cases(data_dir / "json-schema-test-suite.jsonl.xz"), "any", num_walks=0)
    assert unsound(scores) == []
    # These refer to the metaschema, which is another document.
    assert {found.name for found in scores if not found.passed} == {"defs-0", "ref-6"}


def test_a_sample_of_maskbench(by_token, data_dir):
    scores = score(by_token, islice(read_cases(data_dir / "maskbench.jsonl.xz"), 40), "any", num_walks=1)
    assert [found for found in scores if not found.passed] == []
    assert unsound(scores) == []


def test_the_scorer_notices_each_kind_of_failure(by_byte):
    class Careless(Structgen):
        def compile(self, schema):
            return super().compile({"type": "string"})

    tests = [{"valid": True, "data": 1}, {"valid": False, "data": "a"}]
    case = {"name": "integer", "schema": {"type": "integer"}, "tests": tests}
    found = Scorer(by_byte.vocabulary, num_walks=1).score(Careless(by_byte.vocabulary, Settings()), case)
    assert found.rejected_valid == ["1"]
    assert found.accepted_invalid == [{"test": 1, "validator_accepts": False}]
    assert found.walks == ["invalid"]
