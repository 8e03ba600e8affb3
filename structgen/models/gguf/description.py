"""Writing what a GGUF file says of its model as the small files of a transformers checkpoint.

Reading a header takes seconds, and three processes need it, so the result is kept in the Hugging Face cache.
"""

import hashlib
import json
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from gguf import ReaderTensor
from huggingface_hub import cached_assets_path

from structgen.models.gguf.config import model_config
from structgen.models.gguf.files import GgufFile, files_of
from structgen.models.gguf.header import Header
from structgen.models.gguf.tokenizer import end_tokens, save_tokenizer

TABLE = "gguf_tensors.json"
_VERSION = 1  # Raise it when a description would come out differently.
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# Newer files of Qwen3.5 merge these. Each is its two parts, and the key that gives the second's height.
_MERGED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate", "ssm.inner_size"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", "ssm.time_step_rank"),
}


def describe(path: str, revision: str | None) -> Path:
    """Return the folder."""
    files = _files(path, revision)
    digest = hashlib.sha256(repr([_VERSION, *(file.identity() for file in files)]).encode()).hexdigest()
    folder = cached_assets_path("structgen", subfolder="gguf") / digest[:32]
    if not folder.is_dir():
        with TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.mkdir()
            _write(files, draft)
            with suppress(OSError):  # Another process was first.
                draft.rename(folder)
    return folder


_files = cache(files_of)  # So that the Hub is asked once.


def _write(files: list[GgufFile], folder: Path) -> None:
    with ExitStack() as stack:
        readers = [stack.enter_context(file.header()) for file in files]
        values = {key: field.contents() for key, field in readers[0].fields.items()}
        header = Header(values, {tensor.name: tensor for reader in readers for tensor in reader.tensors})
        config, ends = model_config(header), end_tokens(values)
        places = {
            name: (part, start, tensor.tensor_type.name, shape)
            for part, reader in enumerate(readers)
            for tensor in reader.tensors
            for name, start, shape in _unmerged(tensor, header)
        }
        table = {"sizes": [len(reader.data) for reader in readers], "tensors": places}
    save_tokenizer(values, folder)
    stored = {
        "quant_method": "gguf",
        "architecture": header.architecture,
        "layers": config["num_hidden_layers"],
        "types": {name: kind for name, (_, _, kind, shape) in places.items() if len(shape) > 1},
    }
    tokens = {"bos_token_id": values.get("tokenizer.ggml.bos_token_id"), "eos_token_id": ends, "pad_token_id": None}
    sampling = {
        name: round(values[key], 6) for own, name in _SAMPLING.items() if (key := f"general.sampling.{own}") in values
    }
    contents = {
        "config.json": config | tokens | {"quantization_config": stored},
        "generation_config.json": tokens | sampling | {"do_sample": bool(sampling)},
        TABLE: table,
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")


def _unmerged(tensor: ReaderTensor, header: Header) -> list[tuple[str, int, list[int]]]:
    """The name, start and shape of the tensor, or of the two whose rows it holds."""
    height, *rest = tensor.shape.tolist()[::-1]
    for merged, (first, second, key) in _MERGED.items():
        if f".{merged}." in tensor.name:
            rows = height - header(key)
            middle = tensor.data_offset + tensor.n_bytes // height * rows
            pair = (first, tensor.data_offset, rows), (second, middle, height - rows)
            return [(tensor.name.replace(merged, name), start, [own, *rest]) for name, start, own in pair]
    return [(tensor.name, tensor.data_offset, [height, *rest])]
