"""How far a quantised checkpoint's logits are from those of its format's own dequantiser, and from the original's.

python -m benchmarks.engine.quantized_logits HuggingFaceTB/SmolLM2-360M-Instruct ./smol-awq ./smol-Q8_0.gguf

The dequantisers are the packages gguf, compressed-tensors and gptqmodel (GPTQ and AWQ), and transformers' for FP8.
Each figure is the median over positions of the error, relative to the logits' size.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from structgen.models.hub import read_json
from structgen.models.loading import load_model
from structgen.models.options import ModelOptions
from tests.models.driver import Driver, reference_logits, typical_error

TEXT = "The Eagle is a cheap coffee shop by the river, near Burger King. Families are welcome, and it is rated 3 of 5."


def dequantized(path: str) -> Any:
    settings = read_json(path, "config.json")["quantization_config"]
    method, plain = settings["quant_method"], {"dtype": torch.float32}
    if method == "gguf":
        return AutoModelForCausalLM.from_pretrained(Path(path).parent, gguf_file=Path(path).name, **plain)
    if method == "fp8":
        widening = transformers.FineGrainedFP8Config(dequantize=True)
        return AutoModelForCausalLM.from_pretrained(path, quantization_config=widening, **plain)
    if method == "compressed-tensors":
        from compressed_tensors.quantization import disable_quantization

        widening = transformers.CompressedTensorsConfig(run_compressed=False)
        model = AutoModelForCausalLM.from_pretrained(path, quantization_config=widening, **plain)
        return model.apply(disable_quantization)  # Of activations.
    return by_gptqmodel(path, "awq" if settings.get("format") == "gemm" else method)


def by_gptqmodel(path: str, method: str) -> Any:
    from gptqmodel import GPTQModel
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    model = GPTQModel.load(path, backend=f"{method}_torch", device="cpu").model
    for name, layer in list(model.named_modules()):
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            if method == "awq":
                weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, layer.bits, layer.group_size)
            else:
                weight = layer.dequantize_weight()
            linear = torch.nn.Linear(*weight.shape, bias=False, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(weight.T), layer.bias
            model.set_submodule(name, linear)
    return model.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original")
    parser.add_argument("checkpoints", nargs="+")
    args = parser.parse_args()
    tokens = [AutoTokenizer.from_pretrained(args.original).encode(TEXT)]
    original = reference_logits(AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32), tokens)
    print("| Checkpoint | From its dequantiser's | From the original's |")
    for path in args.checkpoints:
        found = Driver(load_model(ModelOptions(path)), tokens).run([(len(tokens[0]) - 3,), (1,), (1,), (1,)])
        error = typical_error(found, reference_logits(dequantized(path), tokens))
        print(f"| {Path(path).name} | {error:.2%} | {typical_error(found, original):.1%} |", flush=True)


if __name__ == "__main__":
    main()
