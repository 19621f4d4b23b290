"""Copies of a model in the formats that GPU engines load.

compressed-tensors and transformers pack and dequantise their own formats. AWQ and GPTQ are packed here, in the
layouts that tests/models/quantized/record.py recorded from their libraries.
"""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

NOT_QUANTIZED = r".*(embed_tokens|lm_head|router|mlp\.gate$|shared_expert_gate|conv1d|conv\.conv|patch_embed)"
WIDE = {"hidden_size": 128, "intermediate_size": 256}
"""The sizes of a tiny model whose rows are whole groups of 128."""


class Words:
    """AWQ, or GPTQ in the first version of its format. `pack` gives tensors by their names, and the rounded weights."""

    def __init__(self, method, group_size=128, sym=False):
        self.config = {"quant_method": method, "bits": 4, "group_size": group_size, "sym": sym}

    def pack(self, name, weight):
        size, layer = self.config["group_size"], name.removesuffix(".weight")
        low, high = _ranges(weight, 1, size)
        if self.config["sym"]:
            low, high = -torch.maximum(-low, high), torch.maximum(-low, high)
        scales = ((high - low) / 15).half().float().clamp(min=2**-14)
        zeros = torch.full_like(scales, 8) if self.config["sym"] else (-low / scales).round().clamp(0, 15)
        groups = torch.arange(weight.shape[1]) // size
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
        if self.config["quant_method"] == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            parts = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        else:
            parts = {"qweight": _words(codes).T, "qzeros": _words(zeros.T) - 0x11111111, "g_idx": groups.int()}
        parts["scales"] = scales.T.half()
        return {f"{layer}.{part}": each for part, each in parts.items()}, scales[:, groups] * (codes - zeros[:, groups])


class Fp8:
    def __init__(self, block=(128, 128), **fields):
        settings = FineGrainedFP8Config(weight_block_size=block, **fields)
        self.config = json.loads(settings.to_json_string(use_diff=False))
        self._quantizer = SimpleNamespace(quantization_config=settings)

    def pack(self, name, weight):
        """transformers leaves alone a matrix that its blocks do not divide."""
        if len(tensors := Fp8Quantize(self._quantizer).convert({name: weight})) == 1:
            return tensors, weight
        pair = {"weight": tensors[name], "weight_scale_inv": tensors[f"{name}_scale_inv"]}
        return tensors, Fp8Dequantize(self._quantizer).convert(pair)["weight"].float()


class Compressed:
    def __init__(self, format, preset=None, *, targets=("Linear",), **weights):
        """A preset of the library, or else the fields of its `weights`."""
        self.scheme = (
            preset_name_to_scheme(preset, list(targets))
            if preset
            else QuantizationScheme(targets=list(targets), weights=QuantizationArgs(**weights))
        )
        self.scheme.format = format
        self.config = compressed_config([self.scheme], format)

    def pack(self, name, weight):
        settings, state = self.scheme.weights, {"weight": weight}
        rows, inputs = settings.block_structure or (1, settings.group_size or weight.shape[1])
        is_whole = settings.strategy == "tensor"
        low, high = (weight.min()[None], weight.max()[None]) if is_whole else _ranges(weight, rows, inputs)
        if settings.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, settings, state.get("weight_global_scale"))
        # The scales are those of a model in bf16.
        state |= {"weight_scale": scales.bfloat16().float(), "weight_zero_point": zeros}
        compressor = BaseCompressor.get_value_from_registry(self.scheme.format)
        parts = compressor.compress(state, self.scheme)
        rounded = compressor.decompress(parts, self.scheme)["weight"].float()
        return {f"{name.removesuffix('weight')}{part}": each for part, each in parts.items()}, rounded


def compressed_config(schemes, format):
    groups = {f"group_{index}": scheme for index, scheme in enumerate(schemes)}
    config = QuantizationConfig(config_groups=groups, format=format, ignore=["lm_head", f"re:{NOT_QUANTIZED}"])
    return json.loads(config.model_dump_json())


def save_quantized(folder, original, packer, *, skip=NOT_QUANTIZED, rounded=None) -> Path:
    """`skip` matches the layers that stay floats. The folder `rounded` gets the same weights as plain floats."""
    packed, floats = {}, load_file(Path(original, "model.safetensors"))
    for name, tensor in floats.items():
        # Only FP8 has a layout for a stack of experts.
        is_matrix = (tensor.ndim == 2 and name.endswith(".weight")) or (tensor.ndim == 3 and isinstance(packer, Fp8))
        if is_matrix and not re.match(skip, name.removesuffix(".weight")):
            parts, floats[name] = packer.pack(name, tensor.float())
            packed |= parts
        else:
            packed[name] = tensor
    for place, tensors in ((folder, packed), (rounded, floats)):
        if place:
            shutil.copytree(original, place, ignore=shutil.ignore_patterns("*.safetensors"))
            save_tensors(place, tensors)
    change_config(folder, quantization_config=packer.config)
    return Path(folder)


def save_tensors(folder, tensors):
    kept = {name: tensor.contiguous() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, Path(folder, "model.safetensors"), {"format": "pt"})


def change_config(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def _ranges(weight, rows, inputs):
    """The least and the largest weight of each block, with 0 between them."""
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    blocks = padded.reshape(len(padded) // rows, rows, -1, inputs)
    return blocks.amin((1, 3)).clamp(max=0), blocks.amax((1, 3)).clamp(min=0)


def _words(codes, order=range(8)):
    eights = codes.long().reshape(len(codes), -1, 8)[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).int()
