"""The logprobs that are written out are those that a program in the same process gets."""

import json
import random

import pytest

from structgen.engine.inflight.logprobs import logprob_lists
from structgen.engine.ipc.messages import LogprobOptions
from structgen.engine.ipc.packed_logprobs import PAIR, certain, unscored
from structgen.server.json_pieces import json_bytes


@pytest.mark.parametrize("options", [LogprobOptions(), LogprobOptions(3), LogprobOptions(2, (5, 9))])
@pytest.mark.parametrize("opening", [[], [unscored(4)]])
@pytest.mark.parametrize("length", [0, 2, 30])
def test_written_at_once_as_one_by_one(options, opening, length):
    rng, width = random.Random(0), 1 + options.top + len(options.token_ids)
    drawn = [b"".join(PAIR.pack(-rng.random(), rng.randrange(99)) for _ in range(width)) for _ in range(length)]
    lists = logprob_lists("input", [*opening, *drawn, certain(5, options)], options, str)
    assert json.loads(json_bytes(lists)) == {name: list(lazy) for name, lazy in lists.items()}
