"""Trial passes at start: whether a model agrees with transformers, is batch-invariant and fits a CUDA graph."""

import logging
import warnings
from itertools import accumulate

import torch
from torch import Tensor

from structgen.models.batch import ForwardBatch
from structgen.models.decoder import DecoderModel
from structgen.models.errors import ModelError
from structgen.models.options import ModelOptions
from structgen.models.positions import uses_alibi
from structgen.models.support import TESTED_FAMILIES, refusal
from structgen.models.weights import Weights
from structgen_kernels.layouts import AttentionBatch, StateBatch

logger = logging.getLogger(__name__)

_PAGE_SIZE = 16
_LENGTH = 12  # Tokens in each trial sequence, so that it fits one page.
_SEQUENCES = 3
_ALL_WHOLE = [(index, 0, _LENGTH) for index in range(_SEQUENCES)]
# Share of the logits' size by which two right implementations may differ.
_TOLERANCE = {torch.float32: 0.002, torch.float16: 0.03, torch.bfloat16: 0.1}
_INT8_TOLERANCE = 0.1
_FP8_TOLERANCE = 0.3


def start_decoder(weights: Weights, options: ModelOptions) -> DecoderModel:
    """Return the model, or raise ModelError if it would give wrong output."""
    model = DecoderModel(weights, options)
    config = model.module.get_decoder().config
    own_code = not type(model.module).__module__.startswith("transformers.models.")
    model.allocate_kv(_SEQUENCES + 1, _PAGE_SIZE)
    model.allocate_states(_SEQUENCES + 1)
    tested = config.model_type in TESTED_FAMILIES and (config is model.config or model.takes_images)
    if (own_code or not tested) and not uses_alibi(config):
        tolerance = _INT8_TOLERANCE if weights.projections.rounding else _TOLERANCE[model.dtype]
        has_fp8 = weights.projections.rounding == "fp8" or options.kv_cache_dtype != "auto"
        _compare_with_transformers(model, _FP8_TOLERANCE if has_fp8 else tolerance)
    if options.deterministic and (weights.shard or not model.is_fused):
        _check_invariance(model)
    if model.device.type == "cuda" and model.capturable and not model.is_fused:
        model.capturable = not _waits_for_device(model)
        if not model.capturable:
            logger.warning("%s reads results back in mid-pass, so it runs without CUDA graphs.", config.model_type)
    if model.device.type == "cuda":
        torch.cuda.empty_cache()  # The KV pool is sized by what is free, and merging and rounding have freed much.
    return model


def _compare_with_transformers(model: DecoderModel, tolerance: float) -> None:
    with model.unpaged():
        expected = model.module(input_ids=_tokens(model)[-1:].to(model.device), use_cache=False).logits[0].float()
    half = _LENGTH // 2
    model.forward(_batch(model, [(_SEQUENCES - 1, 0, half)]))
    found = _logits(model, [(0, 0, _LENGTH), (_SEQUENCES - 1, half, _LENGTH)])[_LENGTH:].float()
    expected = expected[half:]
    # The median, because a near tie between two experts may send a single token to the other one.
    if found.shape != expected.shape or not _relative_errors(found, expected).median() < tolerance:
        raise refusal(model.config, "its logits in a paged batch differ from transformers' own")


def _relative_errors(found: Tensor, expected: Tensor) -> Tensor:
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def _check_invariance(model: DecoderModel) -> None:
    together = _logits(model, _ALL_WHOLE)[-_LENGTH:]
    cuts = [(0, 1), (1, _LENGTH - 1), (_LENGTH - 1, _LENGTH)]
    alone = torch.cat([_logits(model, [(_SEQUENCES - 1, start, end)]) for start, end in cuts])
    if not torch.equal(together, alone):
        raise ModelError(
            f"--enable-deterministic-inference cannot be used with {model.config.model_type}: "
            "it uses an operation whose rounding depends on the batch."
        )


def _waits_for_device(model: DecoderModel) -> bool:
    """Whether a pass synchronises with the host, which a graph cannot record."""
    batch = _batch(model, _ALL_WHOLE)
    model.forward(batch)  # The first pass may compile kernels and fill caches.
    previous = torch.cuda.get_sync_debug_mode()
    batch.clear_memos()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        model.forward(batch)
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode(previous)
    return False


def _tokens(model: DecoderModel) -> Tensor:
    # Low ids, because special and image tokens tend to come last.
    return (torch.arange(_SEQUENCES * _LENGTH).view(_SEQUENCES, _LENGTH) * 7 + 11) % min(model.vocab_size, 1000)


def _logits(model: DecoderModel, chunks: list[tuple[int, int, int]]) -> Tensor:
    return model.logits(model.forward(_batch(model, chunks)))


def _batch(model: DecoderModel, chunks: list[tuple[int, int, int]]) -> ForwardBatch:
    """Each chunk is (sequence, start, end). Sequence i lives in slot i, and in page and state row i + 1."""

    def tensor(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=model.device)

    tokens = _tokens(model).tolist()
    places = [(index, position) for index, start, end in chunks for position in range(start, end)]
    query_start = tensor([0, *accumulate(end - start for _, start, end in chunks)])
    return ForwardBatch(
        input_ids=tensor([tokens[index][position] for index, position in places]),
        positions=tensor([position for _, position in places]),
        kv_rows=tensor([(index + 1) * _PAGE_SIZE + position for index, position in places]),
        attention=AttentionBatch(
            query_start=query_start,
            seq_lens=tensor([end for _, _, end in chunks]),
            slots=tensor([index for index, _, _ in chunks]),
            page_table=tensor(list(range(1, _SEQUENCES + 1)))[:, None],
        ),
        states=StateBatch(
            query_start,
            sources=tensor([index + 1 if start else 0 for index, start, _ in chunks]),
            targets=tensor([index + 1 for index, _, _ in chunks]),
            kept=query_start.diff(),
        ),
    )
