"""Constraints of the kinds that users of other engines report as broken. `cases.jsonl` is model-labelled."""

import json
from pathlib import Path

import pytest

from structgen_grammars import Constraint
from structgen_grammars.constraint import json_text
from tests.grammars.driving import admits

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_each_case_takes_its_texts_and_no_others(compiler, case):
    grammar = compiler.compile(Constraint(case["kind"], json_text(case["constraint"])))
    for text in case["accept"] + case["reject"]:
        assert admits(grammar, text) == grammar.check(text) == (text in case["accept"]), text
