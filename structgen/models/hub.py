"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from structgen.models.errors import ModelError
from structgen.tuning import FILE_NAME, Tuning


@contextmanager
def explained(what: str, path: str) -> Iterator[None]:
    """Turn whatever the libraries raise while reading `path` into a ModelError that names it."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        is_plain = Path(path).is_dir() or is_gguf(path)
        where = "" if is_plain else ", which is no folder here and so was taken as a Hugging Face id"
        cause += "" if is_plain or ":" not in path else " A GGUF file is named in full, as REPO:FILE.gguf."
        raise ModelError(f"Cannot load {what} from {path!r}{where}: {cause}") from error


def described_in(path: str, revision: str | None = None) -> str:
    """Return the folder or Hub id that has the model's config and tokenizer. A GGUF file's are written to one."""
    if not is_gguf(path):
        return path
    from structgen.models.gguf.description import describe

    return str(describe(path, revision))


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf") and not Path(path).is_dir()


def find_file(path: str, name: str, revision: str | None = None) -> Path | None:
    """Return the local copy of one of the model's files, or None if it has no such file."""
    from transformers.utils import cached_file

    found = cached_file(
        described_in(path, revision), name, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return Path(found) if found else None


def read_json(path: str, name: str, revision: str | None = None) -> Any:
    """Return the content of one of the model's JSON files, or None if it has no such file."""
    file = find_file(path, name, revision)
    return json.loads(file.read_text(encoding="utf-8")) if file else None


def read_tuning(name: str, path: str) -> Tuning | None:
    """Return what `structgen tune` put beside an adapter, if it made it."""
    with explained(f"the LoRA adapter {name!r}", path):
        data = read_json(path, FILE_NAME)
        return None if data is None else Tuning.from_json(data)


def read_tensors(path: str, revision: str | None, *, folder: str = "", safe_only: bool = False) -> dict[str, Any]:
    """Return all tensors of a checkpoint, whole or in shards, by name."""
    for whole in ("model.safetensors",) if safe_only else ("model.safetensors", "pytorch_model.bin"):
        index = read_json(path, f"{folder}{whole}.index.json", revision)
        names = sorted(set(index["weight_map"].values())) if index else [whole]
        files = [file for name in names if (file := find_file(path, folder + name, revision))]
        if len(files) == len(names):
            return {name: tensor for file in files for name, tensor in read_tensor_file(file).items()}
    raise ValueError("its weight files are missing")


def read_tensor_file(file: Path) -> dict[str, Any]:
    """Return the tensors of a safetensors file, or of a PyTorch file that holds nothing else."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(file) if file.suffix == ".safetensors" else torch.load(file, "cpu", weights_only=True)
    except SafetensorError as error:
        raise OSError(f"{file} is cut short or damaged ({error}). Fetch it again.") from error
