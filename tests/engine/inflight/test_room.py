"""What the requests in flight may hold."""

import pytest

from structgen.engine.config import EngineConfig
from structgen.engine.errors import RequestError, UnavailableError
from structgen.engine.inflight.room import TOKEN_BYTES, Allowance, MemoryRoom
from structgen.engine.intake.prepare import PreparedPrompt
from structgen.engine.intake.split import Item
from structgen.engine.wire.sampling_params import SamplingParams
from structgen_grammars import Constraint, Lowered

LIMIT = 10_000_000


def prompt(num_tokens=1, program=0, source=None):
    lowered = Lowered("key", Constraint("regex", "a"), "llguidance", bytes(program), source is not None)
    item = Item("", "text", SamplingParams(), source=source)
    return PreparedPrompt(item, [0] * num_tokens, lowered=lowered if program else None)


@pytest.fixture
def room():
    return MemoryRoom(EngineConfig(max_inflight_bytes=LIMIT))


def test_batches_that_fill_the_queue_leave_a_bounded_reserve_for_small_requests():
    places = Allowance(16384)
    places.take("one", 8192)
    places.take("another", 8192)
    assert not places.has_room(129)
    while places.has_room(1):
        places.take(object(), 1)
    assert places.total == 16384 + 2048


@pytest.mark.parametrize("large", [prompt(LIMIT * 2 // 3 // TOKEN_BYTES), prompt(program=1, source="a" * 30_000)])
def test_memory_is_refused_until_it_is_given_back(room, large):
    room.admit("first", [large])
    with pytest.raises(UnavailableError, match="--max-inflight-bytes"):
        room.admit("second", [large])
    room.release("first")
    room.admit("second", [large])


@pytest.mark.parametrize("huge", [prompt(LIMIT // TOKEN_BYTES + 1), prompt(program=1, source="a" * 50_000)])
def test_a_request_that_could_never_fit_is_the_callers_fault(room, huge):
    with pytest.raises(RequestError, match="--max-inflight-bytes allows"):
        room.admit("request", [huge])
    assert room.allowance.total == 0


def test_a_shared_grammar_counts_once_and_until_its_last_request_ends(room):
    for request in range(50):
        room.admit(request, [prompt(program=60_000)])
    for request in range(50):
        assert room.allowance.total > 6_000_000
        room.release(request)
    assert room.allowance.total == 0


def test_a_batch_counts_only_the_sources_that_are_loaded_at_once(room):
    room.admit("batch", [prompt(program=1, source=f"{number:2000}") for number in range(200)])
    assert room.allowance.total < LIMIT / 2
