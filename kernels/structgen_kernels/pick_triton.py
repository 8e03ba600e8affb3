"""The sampler's second kernel: one program a row draws from the summaries of its blocks, with no sort.

Without a filter the best score wins. With one, the best candidate is checked by counting what ranks above it. If the
filter drops it, all that rank lower are dropped too, and the search goes on above it. Both steps read only the blocks
whose summaries leave the answer open.
"""

import triton
import triton.language as tl

from structgen_kernels import layouts, sampling
from structgen_kernels.launch_triton import await_inputs
from structgen_kernels.noise_triton import gumbel_noise, noise_key

BLOCK = tl.constexpr(128)  # tokens to a summary
BATCH = tl.constexpr(64)  # blocks read at once
SUMMARY_PLANES = tl.constexpr(5)
PAST_ALL = tl.constexpr(2**30)  # larger than any token id
NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
COLDEST, HOTTEST = map(tl.constexpr, sampling.TEMPERATURE_RANGE)
TEMPERATURE, TOP_K, TOP_P, MIN_P = map(tl.constexpr, (layouts.TEMPERATURE, layouts.TOP_K, layouts.TOP_P, layouts.MIN_P))


@triton.jit
def summary_planes(summaries, row, num_blocks):
    """Pointers to a row's summaries (each block's top logit, mass, best score and its token) and a scratch list."""
    tops = summaries + row * SUMMARY_PLANES * num_blocks
    winners = (tops + 3 * num_blocks).to(tl.pointer_type(tl.int32))
    return tops, tops + num_blocks, tops + 2 * num_blocks, winners, winners + num_blocks


@triton.jit
def load_filters(settings, truncate):
    """1 / temperature, top-k, top-p, min-p, and whether the row is filtered other than by being greedy."""
    sharpness = 1 / tl.minimum(tl.maximum(tl.load(settings + TEMPERATURE), COLDEST), HOTTEST)
    top_k, top_p, min_p = tl.load(settings + TOP_K), tl.load(settings + TOP_P), tl.load(settings + MIN_P)
    filtered = (truncate != 0) & (top_k != 1) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    return sharpness, top_k, top_p, min_p, filtered


@triton.jit
def best_of(scores, best_score, tokens, axis: tl.constexpr):
    return tl.min(tl.where(scores == best_score, tokens, PAST_ALL), axis)


@triton.jit
def _ranks_above(values, tokens, value, token):
    return (values > value) | ((values == value) & (tokens < token))


@triton.jit
def _list_blocks(listing, chosen):
    """Write the indices of the chosen blocks to `listing` and return their number."""
    places = tl.cumsum(chosen.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(listing + places - 1, tl.arange(0, chosen.shape[0]), mask=chosen)
    tl.debug_barrier()
    return tl.max(places)


@triton.jit
def _load_listed(logits, listing, start, count):
    places = start + tl.arange(0, BATCH)
    blocks = tl.load(listing + places, mask=places < count, other=0)
    tokens = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.load(logits + tokens, mask=(places < count)[:, None], other=float("-inf")), tokens


@triton.jit
def _top_k_floor(tops, peak, top_k):
    """A logit that at least top_k blocks reach, so that nothing below it is among the top k."""
    low, high = tl.min(tl.where(tops > float("-inf"), tops, peak)), peak
    floor = tl.full((), float("-inf"), tl.float32)
    for _ in range(10):
        middle = low / 2 + high / 2
        enough = tl.sum((tops >= middle).to(tl.int32)) >= top_k
        floor, low, high = (
            tl.where(enough, middle, floor),
            tl.where(enough, middle, low),
            tl.where(enough, high, middle),
        )
    return floor


@triton.jit
def _weigh_above(logits, listing, tops, value, token, peak, sharpness):
    """How many tokens rank above the given one, and their probability relative to the best token's."""
    count = _list_blocks(listing, tops >= value)
    number, mass = tl.zeros((BATCH, BLOCK), tl.int32), tl.zeros((BATCH, BLOCK), tl.float32)
    for start in range(0, count, BATCH):
        values, tokens = _load_listed(logits, listing, start, count)
        above = _ranks_above(values, tokens, value, token)
        number += above.to(tl.int32)
        mass += tl.where(above, tl.exp((values - peak) * sharpness), 0.0)
    return tl.sum(number), tl.sum(mass)


@triton.jit(do_not_specialize=["truncate"], do_not_specialize_on_alignment=["slots", "positions"])
def pick_kernel(
    summaries, kept_logits, seeds, positions, truncate, slots, settings, drawn, settings_stride, num_blocks,
    BLOCKS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + row).to(tl.int64)
    top_plane, mass_plane, score_plane, winner_plane, listing = summary_planes(summaries, row, num_blocks)
    blocks = tl.arange(0, BLOCKS)
    tops = tl.load(top_plane + blocks, mask=blocks < num_blocks, other=float("-inf"))
    scores = tl.load(score_plane + blocks, mask=blocks < num_blocks, other=0)
    winners = tl.load(winner_plane + blocks, mask=blocks < num_blocks, other=0)
    sharpness, top_k, top_p, min_p, filtered = load_filters(settings + slot * settings_stride, truncate)
    peak = tl.max(tops)
    if tl.abs(peak) == float("inf"):
        tl.store(drawn + row, NO_TOKEN)
        return
    live = tops > float("-inf")  # The rest of a skipped block's summary was never written.
    top_gaps = (tops - peak) * sharpness
    scores = tl.where(live, top_gaps + scores, float("-inf"))
    if not filtered:
        tl.store(drawn + row, best_of(scores, tl.max(scores), winners, 0))
        return

    logits = kept_logits + row * num_blocks * BLOCK
    key = noise_key(tl.load(seeds + slot), tl.load(positions + row))
    winner_values = tl.load(logits + winners, mask=live, other=float("-inf"))
    mass_limit = tl.full((), float("inf"), tl.float32)
    if top_p < 1:
        mass_limit = top_p * tl.sum(tl.load(mass_plane + blocks, mask=live, other=0) * tl.exp(top_gaps))
    lowest_gap = tl.where(min_p > 0, tl.log(tl.minimum(tl.maximum(min_p, 1e-37), 1.0)), float("-inf"))
    # Only tokens that rank above (value, token) are still in the draw.
    value, token = tl.full((), float("-inf"), tl.float32), tl.full((), PAST_ALL, tl.int32)
    if top_k > 0:
        value = _top_k_floor(tops, peak, top_k)
    searching = tl.full((), True, tl.int1)
    while searching:
        stands = _ranks_above(winner_values, winners, value, token) & ((winner_values - peak) * sharpness >= lowest_gap)
        standing_scores = tl.where(stands, scores, float("-inf"))
        best_score = tl.max(standing_scores)
        best = best_of(standing_scores, best_score, winners, 0)
        # A block whose winner is out may hold another token that beats the best, but only if that winner did.
        count = _list_blocks(listing, (scores > best_score) & (tops >= value) & (top_gaps >= lowest_gap))
        for start in range(0, count, BATCH):
            values, tokens = _load_listed(logits, listing, start, count)
            gaps = (values - peak) * sharpness
            eligible = _ranks_above(values, tokens, value, token) & (gaps >= lowest_gap)
            noisy = tl.where(eligible, gaps + gumbel_noise(key, tokens), float("-inf"))
            score = tl.max(noisy)
            best = tl.where(score > best_score, best_of(noisy, score, tokens, None), best)
            best_score = tl.maximum(best_score, score)
        value, token = tl.load(logits + best), best
        searching = (top_k > 0) | (top_p < 1)
        if searching:
            number, mass = _weigh_above(logits, listing, tops, value, token, peak, sharpness)
            searching = (number > 0) & (((top_k > 0) & (number >= top_k)) | (mass > mass_limit))
    tl.store(drawn + row, token)
