"""The converters that users supply, for model families that transformers lacks."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

ENTRY_POINT_GROUP = "structgen.converters"


@dataclass(frozen=True)
class Converter:
    """Turns a foreign checkpoint into a transformers one, in memory.

    `config` takes the content of config.json and returns a transformers config. `weights` takes that content
    and the checkpoint's tensors by name, and returns the tensors under the names that transformers uses.
    """

    config: Callable[[dict[str, Any]], Any]
    weights: Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]


_registered: dict[str, Converter] = {}


def register_converter(model_type: str, converter: Converter) -> None:
    """Load checkpoints whose config.json has this `model_type` through `converter`, in this process."""
    _registered[model_type] = converter


def find_converter(model_type: str) -> Converter | None:
    """Return the converter registered here, else one that an installed package declares."""
    if model_type in _registered:
        return _registered[model_type]
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=model_type):
        return entry_point.load()
    return None
