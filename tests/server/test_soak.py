"""A short run of benchmarks/server/soak.py."""

from tests.server.soak import held, soak


def test_mixed_traffic_leaves_everything_free(served):
    assert soak(served, range(150), clients=24) == {"answered": 120, "refused": 15, "abandoned": 15}
    served.wait_idle()
    assert served.state()["free_slots"] == 16
    assert set(held(served).values()) == {0}
