import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from structgen_kernels import adjust_logits, sample_tokens
from structgen_kernels.noise import NOISE_SPAN, gumbel_from_bits, gumbel_noise
from tests.kernels.sampling_cases import draw, exact_distribution, exact_logits, make_tables

GREEDY = {"top_k": 1}
SETTINGS = [
    {},
    GREEDY,
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_k": 300, "temperature": 3},
    {"top_p": 0.7},
    {"top_p": 0.1, "temperature": 2},
    {"min_p": 0.2},
    {"top_k": 12, "top_p": 0.8, "min_p": 0.05, "temperature": 1.4},
    {"frequency": 0.5, "presence": -0.25},
    {"repetition": 2, "presence": 1, "has_bias": 1, "top_p": 0.9},
]


def random_rows(rows, vocab, density=0.7):
    """Logits, mask, counts and bias. The logits are coarse, so that many are equal."""
    torch.manual_seed(vocab)
    logits = (torch.randn(rows, vocab) * 8).round() / 4
    counts = torch.randint(0, 3, (rows, vocab)) * torch.randint(0, 2, (rows, vocab))
    return logits, torch.rand(rows, vocab) < density, counts, torch.randn(rows, vocab)


@pytest.mark.parametrize("masked", ["some", "most"])
def test_the_draw_is_the_best_noisy_score_among_what_a_sort_keeps(device, masked):
    settings, vocab = (SETTINGS * 8, 128256) if device == "cuda" else (SETTINGS, 1500)
    logits, allowed, counts, bias = random_rows(len(settings), vocab, 0.7 if masked == "some" else 0.02)
    allowed[:, : 0 if masked == "some" else 600] = False
    seeds = [(-1) ** row * row * 3**35 for row in range(len(settings))]
    positions = [7 * row for row in range(len(settings))]
    tables = make_tables(settings, vocab, device, allowed=allowed, counts=counts, bias=bias, seeds=seeds)
    expected = []
    for row, setting in enumerate(settings):
        exact = exact_distribution(exact_logits(logits[row], setting, allowed[row], counts[row], bias[row]), setting)
        expected.append(
            int((exact.log().numpy() + gumbel_noise(seeds[row], positions[row], np.arange(vocab))).argmax())
        )
    buffer = torch.full((len(settings), vocab + 24), 99.0, dtype=torch.float16, device=device)
    view = buffer[:, :vocab].copy_(logits)
    assert draw(view, tables, positions=positions) == expected
    assert torch.equal(view.float().cpu(), logits)


@pytest.mark.parametrize("setting", [s for s in SETTINGS if s != GREEDY], ids=str)
def test_frequencies_match_the_exact_distribution(setting):
    """Uses the GPU if there is one. The interpreter is too slow for this; the test above ties it to the reference."""
    device, draws = ("cuda", 200_000) if torch.cuda.is_available() else ("cpu", 3000)
    logits, allowed, counts, bias = random_rows(1, 400)
    exact = exact_distribution(exact_logits(logits[0], setting, allowed[0], counts[0], bias[0]), setting).numpy()
    tables = make_tables([setting], 400, device, allowed=allowed, counts=counts, bias=bias, seeds=[1234])
    tokens = draw(logits.to(device).expand(draws, -1), tables, slots=[0] * draws, positions=range(draws))
    seen = np.bincount(tokens, minlength=400)
    assert not seen[exact == 0].any()
    bins = np.where(exact * draws >= 5, np.arange(400), exact.argmax())  # Rare tokens are pooled with the likeliest.
    observed, expected = np.bincount(bins, seen), np.bincount(bins, exact * draws)
    assert np.count_nonzero(expected) > 1
    assert chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_neighbouring_seeds_and_positions_draw_independently():
    tokens = np.arange(6)
    grid = np.array([[gumbel_noise(seed, at, tokens).argmax() for at in range(60)] for seed in range(60)])
    for first, second in [(grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1]), (grid[1:, :-1], grid[:-1, 1:])]:
        assert chisquare(np.bincount((6 * first + second).ravel())).pvalue > 1e-3


def test_the_noise_is_finite_at_both_ends():
    high, low = gumbel_from_bits(np.array([0, 2**32 - 1], dtype=np.uint32))
    assert 0 < high - low < NOISE_SPAN


def test_adjust_logits(device):
    logits, allowed, counts, bias = random_rows(3, 600)
    settings = SETTINGS[-2:] + SETTINGS[:1]
    tables = make_tables(settings, 600, device, allowed=allowed, counts=counts, bias=bias)
    slots, mask_rows = torch.tensor([[1, 2, 0], [0, 1, -1]], dtype=torch.int32, device=device)
    masks = [allowed[0], allowed[1], torch.ones(600, dtype=torch.bool)]
    expected = [exact_logits(logits[i], settings[s], masks[i], counts[s], bias[s]) for i, s in enumerate([1, 2, 0])]
    adjusted = adjust_logits(logits.to(device), tables, slots, mask_rows)
    torch.testing.assert_close(adjusted.cpu(), torch.stack(expected).float())
    rows = {"slots": [1, 2, 0], "mask_rows": [0, 1, -1]}
    assert draw(adjusted, tables, adjusted=True, **rows) == draw(logits, tables, **rows)


def test_repetition_penalty_divides_gains_and_multiplies_losses(device):
    tables = make_tables([{"repetition": 1.5}], 3, device, counts=torch.tensor([[1, 2, 0]]))
    row = torch.zeros(1, dtype=torch.int32, device=device)
    adjusted = adjust_logits(torch.tensor([[3.0, -2, 3]], device=device), tables, row, row)
    assert adjusted[0].tolist() == pytest.approx([2, -3, 3])


@pytest.mark.parametrize("setting", [{}, GREEDY, {"top_p": 0.5}], ids=str)
def test_a_row_with_nothing_to_draw_fails_alone(device, setting):
    logits, allowed = torch.zeros(5, 200), torch.ones(5, 200, dtype=torch.bool)
    allowed[0], logits[1], logits[2, 150] = False, -torch.inf, torch.nan
    logits[3, 5], allowed[3, 5], logits[3, 9] = torch.nan, False, 90
    logits[4, 170] = torch.inf
    assert draw(logits, make_tables([setting] * 5, 200, device, allowed=allowed)) == [-1, -1, -1, 9, 170]


@pytest.mark.parametrize("setting", [GREEDY, {"top_p": 0.01}, {"min_p": 1}, {"temperature": 1e-6}], ids=str)
def test_the_mask_comes_first_and_no_bias_lifts_it(device, setting):
    allowed, bias = torch.tensor([[False, True, True]]), torch.tensor([[1e30, 0, 0]])
    tables = make_tables([setting | {"has_bias": 1}], 3, device, allowed=allowed, bias=bias)
    assert draw(torch.tensor([[9.0, 1, 2]]), tables) == [2]
    assert draw(torch.tensor([[9.0, 1, 2]]), tables, adjusted=True) == [2]


def test_columns_past_the_mask_are_never_drawn(device):
    tables = make_tables([GREEDY], 96, device, allowed=torch.ones(1, 64, dtype=torch.bool))
    logits = torch.arange(96.0).expand(2, -1)
    assert draw(logits, tables, slots=[0, 0], mask_rows=[0, -1], truncate=False) == [63, 95]


@pytest.mark.parametrize("setting", [{"has_bias": 1}, {"top_k": 2, "temperature": 1e39}], ids=str)
def test_extreme_settings_leave_the_draw_random(device, setting):
    logits, bias = torch.zeros(300), torch.zeros(1, 300)
    logits[[3, 200]], bias[0, [3, 200]], logits[7] = 1, 1e30, -torch.inf
    tables = make_tables([setting], 300, device, bias=bias)
    assert set(draw(logits.expand(8, -1), tables, slots=[0] * 8, positions=range(8))) == {3, 200}


def test_a_subset_of_the_columns_gives_the_same_draw():
    logits, allowed, counts, bias = random_rows(len(SETTINGS), 1000, 0.02)
    tables = make_tables(SETTINGS, 1000, "cpu", allowed=allowed, counts=counts, bias=bias)
    token_ids = allowed.any(0).nonzero()[:, 0].flip(0)
    assert draw(logits[:, token_ids], tables, token_ids=token_ids) == draw(logits, tables)


def test_tables_narrower_than_the_logits_are_refused(device):
    row = torch.zeros(1, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="logits: 40 columns"):
        sample_tokens(torch.zeros(1, 40, device=device), make_tables([{}], 32, device), row, row, row)
