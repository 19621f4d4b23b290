"""Makes layers.safetensors: random layers as AutoAWQ and GPTQModel pack them, and as they dequantise them again.

Neither library installs beside the project's PyTorch and transformers, so they were run once from a scratch folder:
AutoAWQ 0.2.7.post3, and GPTQModel 7.7.0 with pypcre, logbar, tokenicer, device-smi, defuser and torchao.

    PYTHONPATH=SCRATCH python tests/models/quantized/record.py

A case NAME has the library's tensors NAME.qweight and so on, and NAME.expected, in fp16 as the library computes it.
The file's metadata has each case's quantization_config.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

OUTPUTS = 32


def random_layer(bits, inputs, groups, symmetric):
    """A linear layer whose weights lie on the grid of its scales and zero points, which are [outputs, groups]."""
    shape = OUTPUTS, int(groups.max()) + 1
    scales = 2.0 ** -torch.randint(5, 9, shape) * torch.randint(64, 128, shape) / 64
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, shape)
    linear = torch.nn.Linear(inputs, OUTPUTS, bias=False)
    linear.weight.data = scales[:, groups] * (torch.randint(2**bits, (OUTPUTS, inputs)) - zeros[:, groups])
    return linear, scales, zeros.float()


def awq(inputs, group_size):
    sys.modules.setdefault("awq", importlib.util.module_from_spec(importlib.util.find_spec("awq")))  # skips its models
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = random_layer(4, inputs, torch.arange(inputs) // group_size, symmetric=False)
    layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T)
    expected = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, group_size).T
    assert torch.equal(expected, linear.weight.half())
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    return config, {**layer.state_dict(), "expected": expected}


def gptq(inputs, group_size, bits, *, sym, desc_act=False, version="gptq"):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module, convert_gptq_v2_to_v1_format_module

    order = torch.randperm(inputs) if desc_act else torch.arange(inputs)
    groups = (order // (inputs if group_size == -1 else group_size)).int()
    linear, scales, zeros = random_layer(bits, inputs, groups, sym)
    layer = TorchLinear(bits, group_size, sym, desc_act, inputs, OUTPUTS)
    layer.pack_original(linear, scales, zeros, groups)
    if version == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
    saved = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    if version == "gptq":
        convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    expected = layer.dequantize_weight().T
    assert torch.equal(expected, linear.weight.half())
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return config | {"checkpoint_format": version}, {**saved, "expected": expected}


if __name__ == "__main__":
    torch.manual_seed(0)
    cases = {
        "awq": awq(256, 128),
        "awq_64": awq(128, 64),
        "gptq": gptq(256, 128, 4, sym=True),
        "gptq_zeros": gptq(256, 128, 4, sym=False),
        "gptq_v2": gptq(128, -1, 4, sym=False, version="gptq_v2"),
        "gptq_short_group": gptq(96, 64, 4, sym=False),
        "gptq_act_order": gptq(64, 32, 4, sym=True, desc_act=True),
        "gptq_2": gptq(64, 32, 2, sym=False),
        "gptq_3": gptq(64, 32, 3, sym=False),
        "gptq_8": gptq(64, 32, 8, sym=True),
        "gptq_8_zeros": gptq(64, 32, 8, sym=False),
    }
    tensors = {f"{case}.{name}": each.contiguous() for case in cases for name, each in cases[case][1].items()}
    configs = {case: json.dumps(config) for case, (config, _) in cases.items()}
    save_file(tensors, Path(__file__).with_name("layers.safetensors"), configs)
