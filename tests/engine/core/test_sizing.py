"""The KV pool's size on a GPU, from made-up memory figures."""

from types import SimpleNamespace

import pytest
import torch

from structgen.engine.config import EngineConfig
from structgen.engine.core import sizing
from structgen.engine.core.sizing import choose_num_pages, choose_sizes

GIB = 2**30


@pytest.mark.parametrize(
    ("free_gib", "settings", "pool_gib"),
    [(84, {}, 78), (8, {}, 4), (84, {"mem_fraction_static": 0.5}, 34), (84, {"max_total_tokens": 8192}, 1)],
)
def test_the_pool_is_sized_from_free_memory(monkeypatch, free_gib, settings, pool_gib):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * GIB, 100 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 16 * GIB)
    model = SimpleNamespace(device=torch.device("cuda"), context_length=8192, kv_bytes_per_token=2**17, state_bytes=0)
    config = EngineConfig(**settings)
    sizes = choose_sizes(config, model)
    num_pages = choose_num_pages(config, model, sizes)
    assert (num_pages - 1) * sizes.page_size * model.kv_bytes_per_token == pool_gib * GIB


@pytest.mark.parametrize(
    ("free_gib", "settings", "slots", "snapshots"),
    [
        (70, {}, 256, 64),
        (12, {}, 78, 19),
        (0.1, {}, 1, 4),
        (70, {"mem_fraction_static": 0.275}, 78, 19),
        (70, {"max_total_tokens": 58 * 2**15}, 78, 19),
    ],
)
def test_slots_are_fewer_where_states_would_crowd_out_the_pool(monkeypatch, free_gib, settings, slots, snapshots):
    """As for Qwen3.5-4B on a GPU of 80 GiB."""
    monkeypatch.setattr(sizing, "free_bytes", lambda device: free_gib * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free_gib * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10 * GIB)
    model = SimpleNamespace(
        device=torch.device("cuda"), context_length=8192, kv_bytes_per_token=2**15, state_bytes=50 * 2**20
    )
    sizes = choose_sizes(EngineConfig(**settings), model)
    assert (sizes.num_slots, sizes.num_snapshots) == (slots, snapshots)
