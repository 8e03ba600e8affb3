"""What the interpreter cannot show: graph replay, offsets past 2**31, and which calls compile."""

import pytest
import torch

from structgen_kernels import PackedLinear, paged_attention, sample_tokens, store_kv
from tests.kernels.attention_cases import make_case, plain_attention
from tests.kernels.closeness import assert_near
from tests.kernels.sampling_cases import make_tables

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("size", [4, 256])
def test_one_graph_serves_any_batch_of_its_size(invariant, size):
    case = make_case([(1, 700, 0)] * size, heads=8, dim=128, page_size=16, dtype=torch.bfloat16, device="cuda")
    graph, out = captured(lambda: paged_attention(*case.arguments, scale=0.1, invariant=invariant))
    for starts, lengths in [([0, 1, 3], [700, 33]), ([0, 4], [258]), ([0], [])]:
        case.batch.query_start.copy_(torch.tensor(starts + starts[-1:] * (size + 1 - len(starts))))
        case.batch.seq_lens.copy_(torch.tensor(lengths + [0] * (size - len(lengths))))
        out.fill_(torch.nan)
        graph.replay()
        assert_near(out, plain_attention(*case.arguments, scale=0.1))


def test_a_graph_of_the_sampler_follows_its_tables():
    logits, tables = torch.randn(2, 5000, device="cuda"), make_tables([{"top_p": 0.5}] * 2, 5000, "cuda")
    rows = torch.arange(2, dtype=torch.int32, device="cuda")
    graph, out = captured(lambda: sample_tokens(logits, tables, rows, rows, rows))
    tables.params.copy_(make_tables([{"top_k": 1}] * 2, 5000, "cuda").params)
    graph.replay()
    assert out.tolist() == logits.argmax(1).tolist()


def test_pool_offsets_past_32_bits():
    case = make_case([(3, 3, 0)], dim=128, page_size=16, dtype=torch.float16, device="cuda")
    expected = plain_attention(*case.arguments, scale=0.1)
    page = 2**30 // case.k_pool[0].numel() + 5
    pools = case.k_pool.new_empty(page + 1, 2, *case.k_pool.shape[1:]).unbind(1)
    rows = torch.arange(3, dtype=torch.int32, device="cuda") + page * 16
    store_kv(case.k_pool[1, :3], case.v_pool[1, :3], *pools, rows)
    case.batch.page_table.fill_(page)
    assert_near(paged_attention(case.q, *pools, case.batch, scale=0.1), expected)


def test_new_batch_sizes_compile_nothing(monkeypatch):
    import triton

    def step(size):
        case = make_case([(1, 40 + size, 0)] * size, dim=64, dtype=torch.bfloat16, device="cuda")
        paged_attention(*case.arguments, scale=0.1)
        rows = torch.zeros(size + 1, dtype=torch.int32, device="cuda")[size % 2 :][:size]
        logits = torch.randn(size, 1024, device="cuda")
        sample_tokens(logits, make_tables([{}], 1024, "cuda"), rows, rows, rows, truncate=size > 2, adjusted=size > 16)

    step(2)
    step(20)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
    for size in (1, 3, 16, 100):
        step(size)
    assert not compiled


@pytest.fixture
def linear_gpu(monkeypatch):
    from structgen_kernels import linear_gpu

    monkeypatch.setattr(linear_gpu, "_verdicts", {})
    torch.manual_seed(0)
    return linear_gpu


def bfloat16(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 14336), (2048, 2048), (512, 8192), (8, 4096)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_invariant_product_has_the_same_bits_whoever_computes_it(linear_gpu, shape, has_bias):
    layer = PackedLinear(bfloat16(*shape), bfloat16(shape[0]) if has_bias else None, invariant=True)
    x = bfloat16(1100, shape[1])
    expected = torch.cat([layer(rows) for rows in x.split(50)])
    for count in (65, 100, 144, 272, 513, 1100):
        graph, out = captured(lambda count=count: layer(x[:count]))
        graph.replay()
        assert torch.equal(out, expected[:count]) and torch.equal(layer(x[:count]), expected[:count])


def test_a_library_that_sums_in_another_order_is_not_used(linear_gpu, monkeypatch):
    monkeypatch.setattr(linear_gpu, "library_product", lambda x, weight, *_: x.flip(1) @ weight.flip(1).T)
    layer, x = PackedLinear(bfloat16(6144, 4096), invariant=True), bfloat16(200, 4096)
    assert torch.equal(layer(x)[:10], layer(x[:10]))


def test_a_weight_that_hides_the_order_proves_nothing(linear_gpu):
    assert not linear_gpu.library_agrees(200, torch.zeros_like(bfloat16(6144, 4096)), None, 1)
