"""Loading a model as the options ask."""

import torch

from structgen.models.checkpoint import Checkpoint
from structgen.models.decoder import DecoderModel
from structgen.models.devices import choose_device, choose_kv_dtype
from structgen.models.errors import ModelError
from structgen.models.options import ModelOptions
from structgen.models.paged import PagedModel
from structgen.models.trials import run_trials
from structgen.models.weights import load_weights


def load_model(options: ModelOptions) -> PagedModel:
    """Return the model, ready for `allocate_kv`, or raise ModelError with the reason."""
    device = choose_device(options.device, options.tp_size)
    choose_kv_dtype(options.kv_cache_dtype, torch.float32)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Triton launches on the thread's current device.
    try:
        # Weights made in inference mode could not be edited later.
        with torch.inference_mode(False), torch.no_grad():
            model = DecoderModel(load_weights(Checkpoint(options, device), options), options)
            run_trials(model, deterministic=options.deterministic, fp8=options.kv_cache_dtype != "auto")
            return model
    except torch.OutOfMemoryError as error:
        raise ModelError(f"{device} ran out of memory while loading {options.model_path!r}.") from error
