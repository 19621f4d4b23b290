"""Writes a Q8_0 GGUF file that has the shape of a real model and random weights, which is enough to time an engine.

python benchmarks/random_gguf.py {qwen3.5-4b,gemma-4-e2b} FILE
"""

import argparse
from collections.abc import Iterator

import gguf
import numpy as np

from foredraft.ops.dtype import DType

Shapes = Iterator[tuple[str, tuple[int, ...]]]
Q8_0 = DType.Q8_0.block
FLOAT_MATRICES = ("ssm_conv1d.weight",)


def mlp(inner: int, hidden: int) -> Shapes:
    yield from {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}.items()


def qwen3_5_layer(index: int) -> Shapes:
    hidden = 2560
    yield from {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}.items()
    yield from mlp(9216, hidden)
    if (index + 1) % 4:
        yield from {"attn_qkv": (8192, hidden), "attn_gate": (4096, hidden), "ssm_out": (hidden, 4096)}.items()
        yield from {"ssm_alpha": (32, hidden), "ssm_beta": (32, hidden), "ssm_conv1d": (8192, 4)}.items()
        yield from {"ssm_a": (32,), "ssm_dt.bias": (32,), "ssm_norm": (128,)}.items()
    else:
        yield from {"attn_q": (8192, hidden), "attn_k": (1024, hidden), "attn_v": (1024, hidden)}.items()
        yield from {"attn_output": (hidden, 4096), "attn_q_norm": (256,), "attn_k_norm": (256,)}.items()


def gemma4_layer(index: int) -> Shapes:
    hidden, head = 1536, 256 if (index + 1) % 5 else 512
    for norm in ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"):
        yield norm, (hidden,)
    yield from mlp(6144 if index < 15 else 12288, hidden)
    yield from {"attn_q": (8 * head, hidden), "attn_k": (head, hidden), "attn_v": (head, hidden)}.items()
    yield from {"attn_output": (hidden, 8 * head), "attn_q_norm": (head,), "attn_k_norm": (head,)}.items()
    yield from {"inp_gate": (256, hidden), "proj": (hidden, 256), "layer_output_scale": (1,)}.items()


QWEN3_5 = {
    "block_count": 32,
    "embedding_length": 2560,
    "feed_forward_length": 9216,
    "attention.head_count": 16,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.freq_base": 1e7,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 32,
    "ssm.inner_size": 4096,
}
GEMMA4 = {
    "block_count": 35,
    "embedding_length": 1536,
    "embedding_length_per_layer_input": 256,
    "feed_forward_length": [6144] * 15 + [12288] * 20,
    "final_logit_softcapping": 30.0,
    "attention.head_count": 8,
    "attention.head_count_kv": 1,
    "attention.key_length": 512,
    "attention.value_length": 512,
    "attention.key_length_swa": 256,
    "attention.value_length_swa": 256,
    "attention.shared_kv_layers": 20,
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [True, True, True, True, False] * 7,
    "rope.freq_base": 1e6,
    "rope.freq_base_swa": 1e4,
    "rope.dimension_count": 512,
    "rope.dimension_count_swa": 256,
}
GEMMA4_TENSORS = {
    "token_embd": (262_144, 1536),
    "per_layer_token_embd": (262_144, 35 * 256),
    "per_layer_model_proj": (35 * 256, 1536),
    "per_layer_proj_norm": (256,),
    "rope_freqs": (256,),
}
# For each model: its architecture, its metadata, the tensors outside its layers, and those of a layer.
MODELS = {
    "qwen3.5-4b": ("qwen35", QWEN3_5, {"token_embd": (248_320, 2560)}, qwen3_5_layer),
    "gemma-4-e2b": ("gemma4", GEMMA4, GEMMA4_TENSORS, gemma4_layer),
}


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"t{index}" for index in range(len(tokens), size)])
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * (size - len(types)))
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def add_tensor(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], values: np.ndarray) -> None:
    """A matrix repeats `values`, scaled so that its outputs are about as large as its inputs."""
    name = name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight"
    if len(shape) == 1 or name.endswith(FLOAT_MATRICES):
        writer.add_tensor(name, np.full(shape, -0.5 if name.endswith("ssm_a") else 0.5, np.float32))
        return
    blocks = np.empty(len(values), Q8_0)
    blocks["values"], blocks["scale"] = values, 1 / (values.std() * shape[1] ** 0.5)
    data = np.resize(blocks.view(np.uint8), (shape[0], shape[1] // 32 * Q8_0.itemsize))
    writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType.Q8_0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file")
    arguments = parser.parse_args()

    architecture, metadata, shapes, layer = MODELS[arguments.model]
    writer = gguf.GGUFWriter(arguments.file, architecture)
    for key, value in (metadata | {"context_length": 32_768, "attention.layer_norm_rms_epsilon": 1e-6}).items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    add_vocabulary(writer, shapes["token_embd"][0])
    shapes = shapes | {"output_norm": (metadata["embedding_length"],)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(metadata["block_count"]) for name, shape in layer(index)}
    values = np.random.default_rng(0).integers(-127, 128, (10_007, 32), np.int8)
    for name, shape in shapes.items():
        add_tensor(writer, name, shape, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
