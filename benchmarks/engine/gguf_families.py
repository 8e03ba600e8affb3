"""Converts a tiny random model of each GGUF architecture with llama.cpp's own script, and compares the logits.

python -m benchmarks.engine.gguf_families PATH/TO/llama.cpp [CASE ...]

The folder is llama.cpp's source, whose `conversion` package needs `sentencepiece`. Each figure should be near 0.001.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.models import tiny
from tests.models.driver import SEQUENCES, Driver, reference_logits, typical_error

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "rope_theta": 1e5}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 8192}
GEMMA3 = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# Changes to tiny's configs, which have settings that GGUF cannot state and no published model has.
CASES = {
    "llama": {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "layer_types": None},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "gemma3": {"num_hidden_layers": 7, "layer_types": None, "query_pre_attn_scalar": 16, "rope_parameters": GEMMA3},
    "gemma4": {"use_double_wide_mlp": True},
    "gemma4_moe": {},
    "gpt_oss": {"rope_parameters": YARN | {"truncate": False}},
    "phi3": tiny.LONGROPE,
    "lfm2": {"conv_bias": False},
}
# These models have no tokenizer to convert.
CONVERT = """
import sys, conversion, convert_hf_to_gguf
conversion.get_model_class(sys.argv.pop()).set_vocab = lambda self: None
convert_hf_to_gguf.main()
"""


def error_of(case: str, source: Path, folder: Path) -> float:
    reference, file = tiny.save(case, folder, **CASES[case]), folder / "model.gguf"
    vocabulary = {"model": {"vocab": {str(index): index for index in range(tiny.VOCAB)}}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))  # Gemma 3's converter counts it.
    flags = ["--outfile", file, "--outtype", "f32", *(["--no-mtp"] if "qwen3_5" in case else [])]
    paths = os.pathsep.join([str(source / "gguf-py"), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", CONVERT, folder, *flags, type(reference).__name__]
    done = subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    sequences = SEQUENCES[2:] if case == "phi3" else SEQUENCES  # The driver does not switch LongRoPE.
    found = Driver(tiny.load(file), sequences).run([tuple(map(len, sequences))])
    return typical_error(found, reference_logits(reference, sequences))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    args = parser.parse_args()
    for case in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{case}: {error_of(case, args.source.resolve(), Path(folder)):.4f}", flush=True)


if __name__ == "__main__":
    main()
