"""Triton kernels, each beside its torch reference.

Every function runs its Triton kernel on CUDA tensors and its reference on any others. Triton is imported on first use.
"""

from structgen_kernels.attention import paged_attention
from structgen_kernels.bitmask import apply_token_bitmask
from structgen_kernels.layers import rms_norm, silu_and_mul
from structgen_kernels.layouts import AttentionBatch, SamplerTables, StateBatch
from structgen_kernels.linear import PackedLinear
from structgen_kernels.pools import rope_and_store, store_kv
from structgen_kernels.recurrent import causal_conv, gated_delta
from structgen_kernels.sampling import adjust_logits, sample_tokens

__all__ = [
    "AttentionBatch",
    "PackedLinear",
    "SamplerTables",
    "StateBatch",
    "adjust_logits",
    "apply_token_bitmask",
    "causal_conv",
    "gated_delta",
    "paged_attention",
    "rms_norm",
    "rope_and_store",
    "sample_tokens",
    "silu_and_mul",
    "store_kv",
]
