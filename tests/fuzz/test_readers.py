"""A seeded slice of benchmarks/fuzz/readers.py, and the inputs that it has found."""

import random

import pytest

from structgen_grammars.regex.python import PythonChar, parse_regex
from tests.fuzz import targets


@pytest.mark.parametrize("name", targets.TARGETS)
def test_random_input_is_read_or_refused(name):
    rng = random.Random(0)
    for _ in range(40):
        targets.run(name, targets.spell(name, rng.randbytes(48)))


def test_a_class_that_recurs_is_worked_out_once(monkeypatch):
    resolved, resolve = [], PythonChar.resolve
    monkeypatch.setattr(PythonChar, "resolve", lambda node: resolved.append(node) or resolve(node))
    parse_regex(r"[\W\d~]" * 1100)
    assert len(resolved) == 1
