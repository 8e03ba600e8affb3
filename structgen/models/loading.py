"""Loading a model as the options ask."""

import torch

from structgen.models.checkpoint import Checkpoint
from structgen.models.devices import choose_kv_dtype, use_device
from structgen.models.embedding import EmbeddingModel
from structgen.models.errors import ModelError
from structgen.models.options import ModelOptions
from structgen.models.paged import PagedModel
from structgen.models.parallel.leader import ParallelModel
from structgen.models.trials import start_decoder
from structgen.models.weights import load_weights


def load_model(options: ModelOptions) -> PagedModel:
    """Return the model, ready for `allocate_kv`, or raise ModelError with the reason."""
    _check_options(options)
    device = use_device(
        options.device, options.tp_size, needs_kernels=options.deterministic or not options.is_embedding
    )
    try:
        # Weights made in inference mode could not be edited later.
        with torch.inference_mode(False), torch.no_grad():
            checkpoint = Checkpoint(options, device)
            if options.is_embedding:
                return EmbeddingModel(checkpoint, options)
            if options.tp_size > 1:
                return ParallelModel(checkpoint, options)
            return start_decoder(load_weights(checkpoint, options), options)
    except torch.OutOfMemoryError as error:
        raise ModelError(f"{device} ran out of memory while loading {options.model_path!r}.") from error


def _check_options(options: ModelOptions) -> None:
    choose_kv_dtype(options.kv_cache_dtype, torch.float32)
    if options.tp_size < 1:
        raise ModelError(f"--tp-size must be at least 1, got {options.tp_size}.")
    only_for_generation = {
        "--tp-size": options.tp_size > 1,
        "--quantization": options.quantization is not None,
        "--lora-paths": bool(options.lora_paths),
        "--kv-cache-dtype": options.kv_cache_dtype != "auto",
    }
    for flag, given in only_for_generation.items():
        if given and options.is_embedding:
            raise ModelError(f"{flag} cannot be used with --is-embedding.")
