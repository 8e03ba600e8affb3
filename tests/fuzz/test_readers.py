"""A seeded slice of benchmarks/fuzz/readers.py, and the inputs that it has found."""

import random

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize("name", targets.TARGETS)
def test_random_input_is_read_or_refused(name):
    rng = random.Random(0)
    for _ in range(40):
        targets.run(name, targets.spell(name, rng.randbytes(48)))
