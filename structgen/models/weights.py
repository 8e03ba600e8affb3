"""One rank's weights and adapters, on its device."""

from dataclasses import dataclass
from typing import Any

import torch

from structgen.models.checkpoint import Checkpoint
from structgen.models.errors import ModelError
from structgen.models.fused import can_fuse
from structgen.models.hub import read_tuning
from structgen.models.lora_files import Factors, is_base_of, read_adapter
from structgen.models.options import ModelOptions
from structgen.models.parallel.group import RankGroup
from structgen.models.parallel.sharding import Shard
from structgen.models.projections import Projections


@dataclass(frozen=True)
class Weights:
    module: Any  # The transformers model.
    projections: Projections
    adapters: list[dict[str, Factors]]
    shard: Shard | None


def load_weights(checkpoint: Checkpoint, options: ModelOptions, group: RankGroup | None = None) -> Weights:
    """Load the model, keeping only this rank's share if there is a group. The group need not be connected yet."""
    tunings = {name: tuning for name, path in options.lora_paths.items() if (tuning := read_tuning(name, path))}
    adapters = []
    for name, path in options.lora_paths.items():
        try:
            adapters.append(read_adapter(name, path, checkpoint.skeleton, options.max_lora_rank))
        except ModelError as error:
            if name not in tunings or tunings[name].base_model == options.model_path:
                raise
            raise ModelError(f"{error}. It was tuned on {tunings[name].base_model!r}.") from None
    shard = Shard(checkpoint.skeleton, group) if group else None
    # On a CPU in float32, fused layers multiply by packed copies, which can then be the only ones.
    packs = checkpoint.device.type == "cpu" and checkpoint.dtype == torch.float32
    quantized = bool(options.quantization or checkpoint.scheme)
    takes_over = quantized or (packs and can_fuse(checkpoint.skeleton.get_decoder()))
    module, unread = checkpoint.load_packed(as_stored=takes_over and packs)
    dtype, device = checkpoint.dtype, checkpoint.device
    projections = Projections(
        module, dtype, device, options.quantization, invariant=options.deterministic, unread=unread
    )
    for name, tuning in tunings.items() if options.load_format != "dummy" else ():
        if not is_base_of(tuning, module, lambda layer: projections.matrix(layer).dense(torch.float32)):
            raise ModelError(
                f"The adapter {name!r} was tuned on {tuning.base_model!r}, and {options.model_path!r} now has other "
                "weights than that had. Serve it on the model that it was tuned on, or tune it on this one."
            )
    if shard:
        shard.split_model(module, projections)
        adapters = [shard.split_adapter(adapter) for adapter in adapters]
    if takes_over:
        projections.take_over()
    return Weights(module.to(device), projections, adapters, shard)
