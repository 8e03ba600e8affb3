"""Writes a checkpoint's layers in each quantised format, by rounding to the nearest.

A packer takes a weight, [out, in], and gives its tensors by the end of their names, and the numbers that they mean.
"""

import json
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

LAYERS = r".*layers\.\d+\..*(_proj(_qkv|_z|_with_mqa)?|\.w[123])\.weight"


def rewrite(source, folder, config, pack, layers=LAYERS):
    """Return the folders of the quantised checkpoint, and of a plain one with the same numbers."""
    packed, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        tensors, plain[name] = {"": tensor}, tensor
        if re.fullmatch(layers, name):
            tensors, plain[name] = pack(tensor)
            name = name.removesuffix("weight")
        packed |= {name + ending: own for ending, own in tensors.items()}
    for name, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
        tensors = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
        save_file(tensors, folder / name / "model.safetensors")
    set_config(folder / "packed", quantization_config=config)
    return folder / "packed", folder / "plain"


def set_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def awq(group=32):
    def pack(weight):
        codes, scales, zeros, numbers = _round(weight, 4, torch.arange(weight.shape[1]) // group)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        words = [_words(part.T.unflatten(1, (-1, 8))[..., order].flatten(1), 4) for part in (codes, zeros)]
        return {"qweight": words[0], "qzeros": words[1], "scales": scales.T}, numbers

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM", "zero_point": True}, pack


def gptq(bits=4, group=32, act_order=False, version="gptq"):
    def pack(weight):
        width = weight.shape[1]
        places = torch.randperm(width, generator=torch.Generator().manual_seed(width)) if act_order else range(width)
        group_of = torch.as_tensor(places) // (group if group > 0 else width)
        codes, scales, zeros, numbers = _round(weight, bits, group_of)
        qzeros = _words(zeros.T - int(version == "gptq"), bits)
        tensors = {"qweight": _words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": group_of.int()}
        return tensors, numbers

    config = {"bits": bits, "group_size": group, "desc_act": act_order, "sym": False, "checkpoint_format": version}
    return {"quant_method": "gptq", **config}, pack


def symmetric_gptq(bits, stored_zero):
    """With Qwen3.5's config, which does not say how zeros are stored."""

    def pack(weight):
        tensors, middle = gptq(bits)[1](weight)[0], 2 ** (bits - 1)
        steps = (weight.abs().unflatten(1, (-1, 32)).amax(2) / (middle - 1)).half()
        wide = steps.float().repeat_interleave(32, 1)
        codes, zeros = (weight / wide).round().long(), torch.full(steps.T.shape, stored_zero)
        tensors |= {"qweight": _words(codes + middle, bits).T, "qzeros": _words(zeros, bits), "scales": steps.T}
        return tensors, codes * wide

    config = {"bits": bits, "group_size": 32, "desc_act": False, "sym": True, "dynamic": {"lm_head": {}}}
    return {"quant_method": "gptq", **config}, pack


def block_fp8(side=32):
    def pack(weight):
        """Of stacked experts too."""
        *_, height, width = weight.shape
        largest = F.max_pool2d(weight.float().abs().view(-1, height, width), side, ceil_mode=True)
        scales = largest.view(*weight.shape[:-2], *largest.shape[1:]) / 448
        steps = scales.repeat_interleave(side, -2).repeat_interleave(side, -1)[..., :height, :width]
        values, name = (weight / steps).to(torch.float8_e4m3fn), "weight" if weight.ndim == 2 else ""
        return {name: values, f"{name}_scale_inv": scales}, values.float() * steps

    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [side] * 2}, pack


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(stack):
        """[experts, in, out]. Any codes serve, so these are random."""
        experts, width, height = stack.shape
        generator = torch.Generator().manual_seed(height)
        blocks = torch.randint(256, (experts, height, width // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}, pack


def compressed(preset, **changes):
    """Packed and unpacked by the library itself."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    container = infer_module_format(torch.nn.Linear, scheme).value
    compressor = BaseCompressor.get_value_from_registry(container)

    def pack(weight):
        whole = weight.shape if arguments.strategy == "tensor" else (1, arguments.group_size or weight.shape[1])
        ends = [sign * F.max_pool2d(sign * weight[None], arguments.block_structure or whole)[0] for sign in (-1, 1)]
        scale, zero = calculate_qparams(*(end.flatten() if end.numel() == 1 else end for end in ends), arguments)
        tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=container, ignore=["lm_head"])
    return config.model_dump(mode="json") | {"quantization_status": "compressed"}, pack


def compressed_act_order():
    """As the library wrote it until it dropped `weight_g_idx`."""

    def pack(weight):
        group_of = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // 32
        codes, scales, zeros, numbers = _round(weight, 4, group_of)
        tensors = {"packed": _words(codes, 4), "scale": scales, "zero_point": _words(zeros.T, 4).T}
        tensors |= {"g_idx": group_of.int(), "shape": torch.tensor(weight.shape)}
        return {f"weight_{name}": tensor for name, tensor in tensors.items()}, numbers

    groups = {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "actorder": "group"}}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}, pack


def _round(weight, bits, group_of):
    """Codes, [out, in]; scales and zero points, [out, groups]; and the numbers that they mean."""
    groups = [weight[:, group_of == group].float() for group in range(int(group_of.max()) + 1)]
    low, high = (torch.stack([end(group, 1) for group in groups], 1) for end in (torch.amin, torch.amax))
    scales = ((high.clamp_min(0) - low.clamp_max(0)).clamp_min(1e-4) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1).long()
    codes = (weight / scales[:, group_of].float() + zeros[:, group_of]).round().clamp(0, 2**bits - 1).long()
    return codes, scales, zeros, (codes - zeros[:, group_of]) * scales[:, group_of].float()


def _words(codes, bits):
    """Each row's codes in 32-bit words, from the low end."""
    return (codes.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()
