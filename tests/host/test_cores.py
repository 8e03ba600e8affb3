import os

import pytest

from structgen.host import cores


@pytest.mark.parametrize(
    ("quota", "expected"), [("max 100000\n", 12), ("150000 100000\n", 2), ("6400000 100000\n", 12), (None, 12)]
)
def test_a_containers_quota_bounds_the_cores(tmp_path, monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(cores, "_QUOTA_FILE", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert cores.usable_cores() == expected
