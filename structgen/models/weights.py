"""One rank's weights and adapters, on its device."""

from dataclasses import dataclass
from typing import Any

from structgen.models.checkpoint import Checkpoint
from structgen.models.lora_files import Factors, read_adapter
from structgen.models.options import ModelOptions
from structgen.models.parallel.group import RankGroup
from structgen.models.parallel.sharding import Shard


@dataclass(frozen=True)
class Weights:
    module: Any  # The transformers model.
    adapters: list[dict[str, Factors]]
    shard: Shard | None


def load_weights(checkpoint: Checkpoint, options: ModelOptions, group: RankGroup | None = None) -> Weights:
    """Load the model, keeping only this rank's share if there is a group. The group need not be connected yet."""
    adapters = [
        read_adapter(name, path, checkpoint.skeleton, options.max_lora_rank)
        for name, path in options.lora_paths.items()
    ]
    shard = Shard(checkpoint.skeleton, group) if group else None
    module = checkpoint.load()
    if shard:
        shard.split_model(module)
        adapters = [shard.split_adapter(adapter) for adapter in adapters]
    return Weights(module.to(checkpoint.device), adapters, shard)
