"""The memory that Llama 8B's layers take in each format, with dummy weights. Needs an NVIDIA GPU.

python -m benchmarks.engine.quantized_memory [--keep FOLDER]

With --keep, each format's config stays there, to be served with --load-format dummy and --tokenizer-path.
"""

import argparse
import gc
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig

from structgen.models.checkpoint import Checkpoint
from structgen.models.options import ModelOptions
from structgen.models.trials import start_decoder
from structgen.models.weights import load_weights

GIB = 2**30
SHAPE = {"vocab_size": 128_256, "intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 8192}
FORMATS = {
    "bfloat16": None,
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "gptq-groups-of-32": {"quant_method": "gptq", "bits": 4, "group_size": 32},
    "gptq-8-bit": {"quant_method": "gptq", "bits": 8, "group_size": 128},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def measure(folder: Path) -> tuple[int, int]:
    """The bytes of the layers once the model is ready, and the most that all took while it loaded."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, options = torch.cuda.memory_allocated(), ModelOptions(str(folder), load_format="dummy")
    model = start_decoder(load_weights(Checkpoint(options, torch.device("cuda", 0)), options), options)
    tables = 2 * model.module.get_input_embeddings().weight.nbytes
    return torch.cuda.memory_allocated() - before - tables, torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path)
    keep = parser.parse_args().keep
    print(f"| {torch.cuda.get_device_name()} | Layers, GiB | Of bfloat16's | Peak of the whole load, GiB |")
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        sizes = []
        for name, settings in FORMATS.items():
            folder, quantized = Path(keep or scratch, name), {"quantization_config": settings} if settings else {}
            LlamaConfig(**SHAPE, **quantized, dtype="bfloat16").save_pretrained(folder)
            layers, peak = measure(folder)
            sizes.append(layers)
            print(f"| {name} | {layers / GIB:.2f} | {layers / sizes[0]:.1%} | {peak / GIB:.2f} |", flush=True)


if __name__ == "__main__":
    main()
