"""Chooses the sizes that the settings leave open: slots, step size and the KV pool."""

from dataclasses import dataclass

import psutil
import torch

from structgen.engine.config import EngineConfig
from structgen.models.devices import free_bytes, host_bytes
from structgen.models.errors import ModelError
from structgen.models.paged import PagedModel

_GIB = 2**30
_MIN_POOL_TOKENS = 64
_CPU_POOL_BYTES = 2 * _GIB  # The prefix cache fills any pool in time, and a laptop has other uses for its memory.
_QUANTIZED_CPU_POOL_BYTES = _GIB // 2  # Else the pool would outweigh a small model several times.

_STATES_SHARE = 0.4  # Of the memory that the settings leave: the most that recurrent states take by default.
_SLOTS_A_SNAPSHOT, _MIN_SNAPSHOTS = 4, 4


@dataclass(frozen=True)
class Sizes:
    """The bounds of a step."""

    context_length: int
    num_slots: int
    chunk_size: int
    page_size: int
    graph_tokens: int  # The largest step that replays a CUDA graph; 0 for none.
    num_snapshots: int = 0  # Of recurrent states, for the prefix cache.

    @property
    def max_step_tokens(self) -> int:
        return self.chunk_size + self.num_slots


def choose_sizes(config: EngineConfig, model: PagedModel) -> Sizes:
    on_gpu = model.device.type == "cuda"
    context_length = config.context_length or model.context_length
    if context_length > model.context_length:
        raise ModelError(f"--context-length {context_length} is more than the model's {model.context_length} tokens")
    num_slots = config.max_running_requests or _default_slots(config, model)
    takes_snapshots = model.state_bytes and not config.disable_radix_cache
    chunk_size = config.chunked_prefill_size or (4096 if on_gpu else 512)
    if chunk_size < 0:
        chunk_size = context_length
    graph_tokens = min(config.cuda_graph_max_bs or 2048, chunk_size + num_slots)
    return Sizes(
        context_length=context_length,
        num_slots=num_slots,
        chunk_size=chunk_size,
        # Only whole pages are shared, and on a CPU each token of a prefix that is computed again is felt.
        page_size=config.page_size or (16 if on_gpu else 2),
        graph_tokens=graph_tokens if on_gpu and not config.disable_cuda_graph else 0,
        num_snapshots=max(_MIN_SNAPSHOTS, num_slots // _SLOTS_A_SNAPSHOT) if takes_snapshots else 0,
    )


def _default_slots(config: EngineConfig, model: PagedModel) -> int:
    wanted = 256 if model.device.type == "cuda" else 32
    if not model.state_bytes:
        return wanted
    room: float = free_bytes(model.device)
    if config.max_total_tokens:
        room -= config.max_total_tokens * model.kv_bytes_per_token
    elif config.mem_fraction_static:
        room = min(room, _left_of(config.mem_fraction_static, model.device))
    num_rows = int(_STATES_SHARE * room) // model.state_bytes
    return max(1, min(wanted, num_rows * _SLOTS_A_SNAPSHOT // (_SLOTS_A_SNAPSHOT + 1)))


def choose_num_pages(config: EngineConfig, model: PagedModel, sizes: Sizes) -> int:
    """The KV pool's size, scratch page included. On a GPU, call it after a full-sized step has run."""
    on_gpu = model.device.type == "cuda"
    free, total = torch.cuda.mem_get_info(model.device) if on_gpu else (free_bytes(model.device), host_bytes())
    bytes_per_token = model.kv_bytes_per_token
    if config.max_total_tokens:
        tokens = config.max_total_tokens
        if tokens * bytes_per_token > free:
            raise ModelError(
                f"--max-total-tokens {tokens} needs {tokens * bytes_per_token / _GIB:.1f} GiB for the KV cache, "
                f"but {free / _GIB:.1f} GiB are free. Lower it, or leave it out."
            )
        return -(-tokens // sizes.page_size) + 1

    if config.mem_fraction_static:
        budget = min(_left_of(config.mem_fraction_static, model.device), 0.98 * free)
    elif on_gpu:
        # The rest is for graphs, logits and fragmentation. Other programs may hold most of the GPU.
        budget = free - max(min(0.06 * total, free / 2), _GIB)
    else:
        wanted = _QUANTIZED_CPU_POOL_BYTES if config.quantization == "int8" else _CPU_POOL_BYTES
        budget = min(free / 2, max(wanted, sizes.context_length * bytes_per_token))
    if budget < _MIN_POOL_TOKENS * bytes_per_token:
        fewer = "lower --max-running-requests, " if model.state_bytes else ""
        raise ModelError(
            f"too little memory is left for the KV cache: {free / _GIB:.1f} of {total / _GIB:.1f} GiB are free after "
            f"loading the model. Use a smaller model or --dtype, {fewer}or raise --mem-fraction-static."
        )
    useful = sizes.num_slots * -(-sizes.context_length // sizes.page_size)
    return min(int(budget) // (bytes_per_token * sizes.page_size), useful) + 1


def _left_of(fraction: float, device: torch.device) -> float:
    """The bytes of that share of the device's memory which this process does not hold yet."""
    if device.type == "cuda":
        return fraction * torch.cuda.mem_get_info(device)[1] - torch.cuda.memory_allocated(device)
    return fraction * host_bytes() - psutil.Process().memory_info().rss
