"""A program written against the last release keeps working: things may be added, and none may be lost."""

import json
import pickle
from itertools import takewhile
from pathlib import Path

import pytest

import structgen
from structgen.engine import errors
from structgen.models import ModelError
from tests.released.surface import surface

RELEASED = json.loads(Path(__file__).with_name("surface.json").read_text())


def losses(released, today):
    for heading, words in released.items():
        if heading not in today:
            yield f"{heading} is gone"
            continue
        # A parameter may gain a default.
        now = [name if (name := word.partition("=")[0]) in words else word for word in today[heading]]
        yield from (f"{heading} lost {word}" for word in words if word not in now)
        if heading.endswith("()"):
            positional = list(takewhile(lambda word: not word.startswith("*"), words))
            if now[: len(positional)] != positional:
                yield f"{heading} has its parameters in another order"
            added = (word for word in now if word not in words)
            yield from (f"{heading} now needs {word}" for word in added if word.isidentifier())


def test_nothing_released_is_lost():
    assert list(losses(RELEASED, surface())) == []


@pytest.mark.parametrize(
    ("today", "is_loss"),
    [
        ("a b=1 c=3 * d=2 e=4", False),
        ("a=0 b=1 * d=2", False),
        ("a b=1 *", True),
        ("a b=2 * d=2", True),
        ("a c=3 b=1 * d=2", True),
        ("a * b=1 d=2", True),
        ("a b=1 * d=2 e", True),
    ],
)
def test_only_a_change_that_breaks_a_call_counts(today, is_loss):
    assert any(losses({"f()": ["a", "b=1", "*", "d=2"]}, {"f()": today.split()})) == is_loss


def test_every_public_error_survives_pickling():
    public = [getattr(module, name) for module in (structgen, errors) for name in module.__all__]
    kinds = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Exception)]
    made = [kind("why") for kind in (*kinds, ModelError)]
    made += [structgen.ChunkError("why", partial=structgen.Result(1)), errors.RequestError("why", "text", 413)]
    for error in made:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
