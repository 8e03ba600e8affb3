"""Serving what `structgen tune` made."""

import dataclasses
from pathlib import Path
from typing import Any

from structgen.engine.config import EngineConfig
from structgen.models.errors import ModelError
from structgen.models.hub import explained, read_tuning
from structgen.tuning import Tuning


def with_base_model(config: EngineConfig) -> tuple[EngineConfig, str | None]:
    """Where the model is a tuned folder: its base model with that adapter, and the adapter's name."""
    folder = config.model_path
    with explained("the tuned model", folder):
        tuning = Tuning.read(folder)
    if tuning is None:
        return config, None
    if Path(tuning.base_model).is_absolute() and not Path(tuning.base_model).exists():
        raise ModelError(
            f"{folder!r} was tuned on the model in {tuning.base_model!r}, which is not there. Name that model where it "
            "is now, and this folder as its adapter: --lora-paths for serve, --lora-path for extract."
        )
    changes: dict[str, Any] = {
        "model_path": tuning.base_model,
        "revision": config.revision or tuning.base_revision,
        "served_model_name": config.served_model_name or folder,
        "lora_paths": {**config.lora_paths, folder: folder},
    }
    return dataclasses.replace(config, **changes), folder


def tunings_of(config: EngineConfig) -> dict[str, Any]:
    """The file of each adapter that has one, for clients to take their prompt from."""
    found = {name: _tuning(name, path) for name, path in config.lora_paths.items()}
    return {name: tuning.to_json() for name, tuning in found.items() if tuning}


def _tuning(name: str, path: str) -> Tuning | None:
    if not Path(path).is_dir():
        return read_tuning(name, path)
    with explained(f"the LoRA adapter {name!r}", path):
        return Tuning.read(path)
