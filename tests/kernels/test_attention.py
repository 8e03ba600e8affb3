import random
from functools import partial

import pytest
import torch

from structgen_kernels import attention_plan, paged_attention
from tests.kernels.attention_cases import make_case, part_of, plain_attention, with_images
from tests.kernels.closeness import assert_near

# (new tokens, length, shared): a decode, a prompt, forced text, a later chunk, a first token.
MIXED = [(1, 70, 0), (19, 19, 0), (5, 131, 64), (21, 50, 16), (1, 1, 0)]
OPTIONS = {
    "plain": {},
    "window": {"window": 9},
    "soft cap": {"soft_cap": 1.5},
    "alibi": {"alibi_slopes": [0.5, 0.25, 0.1, 0.01]},
    "sinks": {"sinks": [4.0, -2.0, 0.5, 7.0]},
}


def options_on(device, name):
    return {
        key: torch.tensor(value, device=device) if isinstance(value, list) else value
        for key, value in OPTIONS[name].items()
    }


def check(case, invariant=False, **options):
    scale = case.q.shape[-1] ** -0.5
    out = paged_attention(*case.arguments, scale=scale, invariant=invariant, **options)
    assert_near(out, plain_attention(*case.arguments, scale=scale, **options))


def assert_pieces_equal_the_whole(case, options):
    whole = paged_attention(*case.arguments, **options)
    for piece in [(0, 6, 7), (0, 1, 6), (1, 0, 1)]:
        part, tokens = part_of(case, *piece)
        assert torch.equal(paged_attention(*part.arguments, **options), whole[tokens])


def test_mixed_batch_with_padding(device, dtype):
    check(make_case(MIXED, dtype=dtype, padding=3, device=device))


@pytest.mark.parametrize("name", ["window", "soft cap", "alibi", "sinks"])
def test_score_options(device, name):
    check(make_case(MIXED[1:4], kv_heads=1, device=device), **options_on(device, name))


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("window", [None, 150])
def test_one_long_sequence_with_padding(device, invariant, window):
    case = make_case([(2, 300, 0)], heads=2, kv_heads=1, padding=1, device=device)
    check(case, invariant, window=window)


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": 9, "kv_heads": 3, "dim": 64, "page_size": 16},
        {"heads": 2, "kv_heads": 2, "dim": 80, "page_size": 1},
        {"heads": 7, "kv_heads": 1, "dim": 6},
        {"heads": 1, "kv_heads": 1, "dim": 256, "page_size": 128},
        {"heads": 8, "kv_heads": 1, "dim": 512},
        {"heads": 2, "kv_heads": 2, "dim": 24, "v_dim": 40},
        {"heads": 20, "kv_heads": 1, "dim": 576, "v_dim": 512, "latent": True},
        {"heads": 2, "kv_heads": 1, "dim": 28, "v_dim": 20, "latent": True},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())),
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_head_shapes(device, shape, dtype):
    case = make_case([(1, 35, 0), (2, 5, 0)], dtype=dtype, device=device, **shape)
    check(case, invariant=dtype == torch.float32)


def test_a_long_prompt_beside_a_decode(device):
    new, heads = (1100, 8) if device == "cuda" else (260, 1)
    for dim in (64, 128, 256) if device == "cuda" else (64,):
        shape = {"heads": heads, "kv_heads": heads, "dim": dim}
        check(make_case([(1, 9, 0), (new, new + 10, 0)], **shape, dtype=torch.float16, device=device))


@pytest.mark.parametrize("pool_dtype", [torch.float8_e5m2, torch.float8_e4m3fn], ids=str)
def test_fp8_pools(device, dtype, pool_dtype):
    check(make_case([(3, 20, 0), (33, 140, 0)], dtype=dtype, pool_dtype=pool_dtype, device=device))


@pytest.fixture
def eager_sharing(monkeypatch):
    """Three sequences with a page in common are worth reading it once for."""
    plan = pytest.importorskip("structgen_kernels.attention_plan_triton")
    monkeypatch.setattr(plan, "MIN_SHARERS", 3)
    monkeypatch.setattr(plan, "MIN_SHARED_READS", 1)
    return plan


@pytest.mark.parametrize("seed", range(8))
def test_long_chunks_and_shared_prefixes_in_16_bits(device, eager_sharing, seed):
    rng = random.Random(seed)
    shapes = [(rng.choice([1, 45]), 330, 0)]
    for _ in range(6):
        shared, new = rng.choice([0, 40, 280, 280]), rng.choice([1, 3, 7, 20])
        shapes.append((new, shared + rng.randint(0, 9) + new, shared))
    heads = {"kv_heads": 1, "dim": 24, "page_size": rng.choice([1, 8])} if seed < 4 else {"heads": 6, "dim": 128}
    case = make_case(shapes, dtype=torch.float16, padding=seed % 3 * 40, device=device, **heads)
    check(case, **options_on(device, list(OPTIONS)[seed % (4 if seed < 4 else 2)]))


@pytest.mark.parametrize("pool_dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_leaders_keys_are_gathered_while_there_is_room(device, eager_sharing, monkeypatch, pool_dtype):
    from structgen_kernels import attention_wide_triton as wide

    monkeypatch.setattr(wide, "GATHER_CAPACITY", 320)
    monkeypatch.setattr(wide, "_MIN_SPLIT_WORK", 0)
    monkeypatch.setattr(wide, "choose_gathered_tile", lambda q, v_pool, _, gpu: wide.choose_wide_tile(q, v_pool, gpu))
    shapes = [(1, 90, 0), (2, 85, 80), (3, 99, 80), (40, 150, 0), (1, 7, 0), (35, 35, 0)]
    case = make_case(shapes, dim=64, dtype=torch.float16, pool_dtype=pool_dtype, padding=2, device=device)
    check(case)
    if plans := [plan for plan in case.batch.memo.values() if isinstance(plan, eager_sharing.WidePlan)]:
        assert set(plans[0].tiles[: plans[0].num_tiles.item(), 1].tolist()) == {0, 128, -1}


@pytest.mark.parametrize("invariant", [False, True])
def test_a_sink_counts_once_when_the_keys_are_split(device, invariant):
    case = make_case([(2, 300, 0)], kv_heads=1, dim=64, padding=1, device=device)
    check(case, invariant, window=128, **options_on(device, "sinks"))


@pytest.mark.parametrize("path", ["whole", "split", "gathered"])
def test_sinks_and_images_in_long_chunks_and_after_a_shared_prefix(device, eager_sharing, monkeypatch, path):
    from structgen_kernels import attention_wide_triton as wide

    monkeypatch.setattr(wide, "_MIN_SPLIT_WORK", 0)
    if path == "gathered":
        monkeypatch.setattr(wide, "GATHER_CAPACITY", 320)
        monkeypatch.setattr(wide, "choose_gathered_tile", lambda q, pool, _, gpu: wide.choose_wide_tile(q, pool, gpu))
    new = 30 if path == "split" else 140
    shapes = [(1, 90, 0), (5, 85, 80), (3, 99, 80), (new, 150, 0), (2, 7, 0)]
    case = make_case(shapes, kv_heads=1, dim=64, dtype=torch.float16, padding=2, device=device)
    case = with_images(case, (1, 78, 83), (3, 30, 100), (3, 122, 147), (4, 5, 6))
    check(case, both_ways=True, window=40 if path == "whole" else None, **options_on(device, "sinks"))


@pytest.mark.parametrize("window", [None, 5])
def test_only_layers_that_ask_attend_both_ways(device, window):
    case = with_images(make_case([(1, 9, 0), (20, 75, 0)], kv_heads=1, device=device), (1, 57, 68), (1, 70, 74))
    check(case, window=window, both_ways=True)
    check(case, window=window)


def test_a_step_without_images_is_causal_in_every_layer(device):
    case = make_case([(3, 9, 0)], device=device)
    assert torch.equal(*(paged_attention(*case.arguments, scale=1.0, both_ways=way) for way in (False, True)))


def test_an_image_across_segments_is_invariant(device, ordered_dot):
    case = with_images(make_case([(9, 260, 0), (3, 20, 16)], kv_heads=1, device=device), (0, 253, 258))
    options = {"both_ways": True, **options_on(device, "sinks")}
    check(case, invariant=True, **options)
    attend = partial(paged_attention, scale=0.3, invariant=True, **options)
    whole = attend(*case.arguments)
    for first, last in [(0, 2), (2, 8), (5, 9)]:  # The last goes on from a cached part of the image.
        part, tokens = part_of(case, 0, first, last)
        assert torch.equal(attend(*part.arguments), whole[tokens])


def test_only_pages_that_sequences_hold_from_their_start_are_read_once(eager_sharing):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    case = make_case([(1, 50, 0)] + [(2, 50, 32)] * 4 + [(1, 50, 0), (9, 50, 32)], device=device)
    case.batch.page_table[case.batch.slots[4], 5] = case.batch.page_table[case.batch.slots[5], 0]
    plan = eager_sharing.plan_wide(case.batch, len(case.q), 4, eager_sharing.PlanTerms(tile_tokens=8, long_tokens=4))
    assert plan.covered.tolist() == [32, 32, 32, 32, 20, 0, 50]
    assert plan.num_tiles.item() == 2 + 2


def test_pools_that_interleave_their_pages(device):
    case = make_case([(3, 20, 0)], device=device)
    case.k_pool, case.v_pool = torch.stack([case.k_pool, case.v_pool], dim=1).unbind(1)
    check(case)


def test_a_step_of_nothing_but_padding_is_zero(device):
    case = make_case([(0, 0, 0)], padding=2, device=device)
    assert not paged_attention(*case.arguments, scale=1.0).any()


@pytest.mark.parametrize("name", OPTIONS)
def test_invariant_mode_ignores_batch_chunking_and_pages(device, ordered_dot, name):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    # The new tokens straddle a boundary of blocks and segments, and the batch is too large to be split over keys.
    length, others = (2564, 300) if device == "cuda" else (260 if name == "plain" else 36, 3)
    shapes = [(7, length, 0)] + [(1, 20, 16)] * others
    case = make_case(shapes, kv_heads=1, dim=128 if device == "cuda" else 16, dtype=dtype, device=device)
    options = {"scale": 0.3, "invariant": True, **options_on(device, name)}
    assert_pieces_equal_the_whole(case, options)


@pytest.mark.parametrize("seed", range(24))
def test_torch_path_is_invariant_for_any_heads_and_threads(seed, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1 + seed % 3)
    rng = random.Random(seed)
    shape = {"kv_heads": rng.choice([1, 1, 4]), "dim": rng.choice([6, 20, 64]), "page_size": rng.choice([1, 1024])}
    case = make_case([(9, rng.choice([70, 600]), 0), (1, 70, 0), (1, 75, 0)], **shape)
    options = {"scale": 0.2, "invariant": True, **options_on("cpu", list(OPTIONS)[seed % 5])}
    assert_pieces_equal_the_whole(case, options)


@pytest.mark.parametrize("seed", range(12))
def test_torch_path_on_random_trees_of_shared_prefixes(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:  # So that long runs of keys are cut.
        monkeypatch.setattr(attention_plan, "MAX_RUN_VALUES", 5000)
    shapes = [(rng.choice([1, 300]), 700, 0)]
    for _ in range(rng.randint(1, 12)):
        shared, new = rng.choice([0, 200, 200, 640]), rng.choice([1, 1, 3, 8, 40])
        shapes.append((new, shared + rng.randint(0, 60) + new, shared))
    case = make_case(shapes, page_size=rng.choice([1, 8]))
    check(case, **options_on("cpu", list(OPTIONS)[seed % 5]))


def test_torch_path_copies_a_long_past_in_pieces(monkeypatch):
    case = make_case([(1, 700, 0)], kv_heads=1, dim=16)
    monkeypatch.setattr(attention_plan, "MAX_RUN_VALUES", 16 * 100)
    check(case)
    (step,) = case.batch.memo.values()
    assert max(gather.num_keys for gather in step.gathers) <= 100


def test_torch_path_reads_a_shared_prefix_once():
    case = make_case([(1, 330, 0)] + [(2, 330, 320)] * 7, page_size=16)
    check(case)
    (step,) = case.batch.memo.values()
    assert sum(gather.shape[0] * gather.num_keys for gather in step.gathers) == 320 + 8 * 10
