"""The server that most HTTP tests share."""

import functools

import pytest

from tests.server.live import live_server
from tests.server.scripted import scripted


@pytest.fixture(scope="session")
def _shared_server(tiny_model_dir):
    with live_server(tiny_model_dir) as server:
        yield server


@pytest.fixture
def served(_shared_server):
    """The tiny model with default settings. A test must leave every slot and page free."""
    yield _shared_server
    _shared_server.wait_idle()


@pytest.fixture
def says(tokenizer):
    """A whole /generate body that makes the model write the given pieces."""
    return functools.partial(_says, tokenizer)


def _says(tokenizer, *pieces, **params):
    return {"text": "Say:", **scripted(tokenizer, *pieces, **params)}
