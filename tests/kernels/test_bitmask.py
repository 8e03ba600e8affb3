import pytest
import torch

from structgen_kernels import apply_token_bitmask


def masked_by_loop(logits, masks, slots):
    expected = logits.tolist()
    for row, slot in zip(expected, slots.tolist(), strict=True):
        words = masks[slot].tolist()
        for token in range(len(row) if slot >= 0 else 0):
            if token // 32 >= len(words) or not words[token // 32] >> token % 32 & 1:
                row[token] = -torch.inf
    return torch.tensor(expected, dtype=logits.dtype, device=logits.device)


def random_masks(rows, vocab, device):
    torch.manual_seed(vocab)
    masks = torch.randint(-(2**31), 2**31, (rows, -(-vocab // 32)), dtype=torch.int32)
    masks[:, 1::3], masks[:, 2::5] = 0, -1
    return masks.to(device)


def check(logits, masks, slots):
    slots = torch.tensor(slots, dtype=torch.int32, device=logits.device)
    expected = masked_by_loop(logits, masks, slots)
    apply_token_bitmask(logits, masks, slots)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("vocab", [31, 32, 33, 1000, 4111])
def test_equals_a_plain_loop(device, dtype, vocab):
    check(torch.randn(3, vocab, device=device).to(dtype), random_masks(4, vocab, device), [2, -1, 0])


def test_many_rows(device, dtype):
    check(torch.randn(12, 1000, device=device).to(dtype), random_masks(4, 1000, device), [0, 1, 3, -1] * 3)


def test_only_bit_31(device):
    logits = torch.ones(1, 64, device=device)
    check(logits, torch.tensor([[-(2**31), 0]], dtype=torch.int32, device=device), [0])
    assert logits.isfinite().nonzero().tolist() == [[0, 31]]


def test_columns_past_the_mask_are_forbidden_only_in_constrained_rows(device):
    check(torch.randn(2, 128, device=device), random_masks(1, 64, device), [0, -1])


@pytest.mark.parametrize("columns", [slice(1000), slice(3, 1003), slice(0, 1024, 2)], ids=str)
def test_views_are_masked_in_place_and_nothing_around_them(device, columns):
    buffer = torch.randn(4, 1024, device=device)
    before = buffer.clone()
    check(buffer[::2, columns], random_masks(6, 2048, device)[::2, ::2], [2, 0])
    before[::2, columns] = buffer[::2, columns]
    assert torch.equal(buffer, before)


def test_a_forbidden_nan_is_masked(device):
    check(torch.tensor([[torch.nan, 1]], device=device), torch.tensor([[2]], dtype=torch.int32, device=device), [0])


@pytest.mark.parametrize(
    ("name", "bad"), [("logits", torch.ones(32)), ("masks", torch.ones(1, 1)), ("slots", torch.zeros(2).int())]
)
def test_bad_arguments_are_named(device, name, bad):
    arguments = {"logits": torch.ones(1, 32), "masks": torch.ones(1, 1).int(), "slots": torch.zeros(1).int(), name: bad}
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        apply_token_bitmask(**{key: tensor.to(device) for key, tensor in arguments.items()})
