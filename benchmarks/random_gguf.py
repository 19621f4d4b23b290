"""Writes a GGUF file that has the shape of a real model and random weights, which is enough to time an engine.

python benchmarks/random_gguf.py MODEL FILE [--format Q8_0]

A model with an output head of its own counts: it continues token t with token t + 1, whatever came before. A smaller
one that is written with an `accuracy` below 1 is therefore a drafter whose acceptance rate is known.
"""

import argparse
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

Shapes = dict[str, tuple[int, ...]]

FORMATS = ("BF16", "Q8_0", "Q4_K_M")
FIRST_WORD = 259
"""The tokens before this one are control tokens and bytes."""

BLOCK = 256  # Matrices are made of blocks of this many weights, as K-quants are.
POOL_SIZE = 10_007  # All blocks are drawn from a pool of this size, so that only the pool has to be quantised.
CHUNK_BLOCKS = 4096
# Layers add so little to the residual stream that it still holds the token's embedding when it reaches the head.
BRANCH_OUTPUTS, BRANCH_GAIN = ("attn_output", "ssm_out", "ffn_down", "ffn_down_exps"), 0.02
NEXT_TOKEN_LOGIT = 24


@dataclass(frozen=True)
class Model:
    architecture: str
    metadata: dict[str, object]
    """The keys lack the architecture's prefix."""
    tensors: Shapes
    """The tensors outside the layers."""
    layers: list[Shapes]

    @property
    def vocabulary(self) -> int:
        return self.tensors["token_embd"][0]

    @property
    def hidden(self) -> int:
        return self.tensors["token_embd"][1]

    @property
    def counts(self) -> bool:
        """Whether it has an output head of its own, and so counts upwards."""
        return "output" in self.tensors


def mlp(hidden: int, inner: int) -> Shapes:
    return {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}


def attention(hidden: int, heads: int, kv_heads: int, head_dim: int) -> Shapes:
    return {
        "attn_q": (heads * head_dim, hidden),
        "attn_k": (kv_heads * head_dim, hidden),
        "attn_v": (kv_heads * head_dim, hidden),
        "attn_output": (hidden, heads * head_dim),
        "attn_q_norm": (head_dim,),
        "attn_k_norm": (head_dim,),
    }


def attention_metadata(heads: int, kv_heads: int, head_dim: int) -> dict[str, object]:
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
    }


def qwen3(*, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int, experts=0) -> Model:
    metadata = attention_metadata(heads, kv_heads, 128) | {"feed_forward_length": inner, "rope.freq_base": 1e6}
    layer = attention(hidden, heads, kv_heads, 128) | {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    if experts:
        metadata |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": inner}
        layer |= {f"{name}_exps": (experts, *shape) for name, shape in mlp(hidden, inner).items()}
        layer |= {"ffn_gate_inp": (experts, hidden)}
    else:
        layer |= mlp(hidden, inner)
    tensors = dict.fromkeys(("token_embd", "output"), (vocabulary, hidden))
    return Model("qwen3moe" if experts else "qwen3", metadata, tensors, [layer] * layers)


def qwen3_5(*, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocabulary: int) -> Model:
    """Its recurrent layers have as many key heads as its attention has query heads, and twice as many value heads."""
    value_heads, values = 2 * heads, 2 * heads * 128
    metadata = attention_metadata(heads, kv_heads, 256) | {
        "feed_forward_length": inner,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    common = mlp(hidden, inner) | {"attn_norm": (hidden,), "post_attention_norm": (hidden,)}
    gated = common | attention(hidden, heads, kv_heads, 256) | {"attn_q": (2 * heads * 256, hidden)}
    recurrent = common | {
        "attn_qkv": (2 * values, hidden),
        "attn_gate": (values, hidden),
        "ssm_out": (hidden, values),
        "ssm_alpha": (value_heads, hidden),
        "ssm_beta": (value_heads, hidden),
        "ssm_conv1d": (2 * values, 4),
        "ssm_a": (value_heads,),
        "ssm_dt.bias": (value_heads,),
        "ssm_norm": (128,),
    }
    stack = [recurrent if (index + 1) % 4 else gated for index in range(layers)]
    return Model("qwen35", metadata, {"token_embd": (vocabulary, hidden)}, stack)


def gemma4(*, layers: int, shared: int, period: int, hidden: int, inner: int, heads: int, vocabulary: int) -> Model:
    """One layer in each `period` has full attention. The last `shared` layers read the KV cache of earlier ones."""
    slides = [(index + 1) % period > 0 for index in range(layers)]
    inners = [inner] * (layers - shared) + [2 * inner] * shared
    metadata = attention_metadata(heads, 1, 512) | {
        "embedding_length_per_layer_input": 256,
        "feed_forward_length": inners,
        "final_logit_softcapping": 30.0,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    }
    tensors = {
        "token_embd": (vocabulary, hidden),
        "per_layer_token_embd": (vocabulary, layers * 256),
        "per_layer_model_proj": (layers * 256, hidden),
        "per_layer_proj_norm": (256,),
        "rope_freqs": (256,),
    }
    common = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"), (hidden,))
    common |= {"inp_gate": (256, hidden), "proj": (hidden, 256), "layer_output_scale": (1,)}
    stack = [
        common | mlp(hidden, width) | attention(hidden, heads, 1, 256 if sliding else 512)
        for width, sliding in zip(inners, slides, strict=True)
    ]
    return Model("gemma4", metadata, tensors, stack)


MODELS = {
    "qwen3-0.6b": qwen3(layers=28, hidden=1024, inner=3072, heads=16, kv_heads=8, vocabulary=151_936),
    "qwen3-8b": qwen3(layers=36, hidden=4096, inner=12_288, heads=32, kv_heads=8, vocabulary=151_936),
    # These are 12 of its 48 layers, which fit a card of 24 GB in 16 bits.
    "qwen3-30b-a3b": qwen3(layers=12, hidden=2048, inner=768, heads=32, kv_heads=4, vocabulary=151_936, experts=128),
    "qwen3.5-4b": qwen3_5(layers=32, hidden=2560, inner=9216, heads=16, kv_heads=4, vocabulary=248_320),
    "gemma-4-e2b": gemma4(layers=35, shared=20, period=5, hidden=1536, inner=6144, heads=8, vocabulary=262_144),
}


def encode(values: np.ndarray, kind: Type) -> np.ndarray:
    """Store floats [blocks, 256] as bytes [blocks, size]. The gguf package cannot make the two K-quants."""
    if kind not in (Type.Q4_K, Type.Q6_K):
        return gguf.quantize(values, kind).view(np.uint8)
    count, zero = len(values), 8 if kind == Type.Q4_K else 32
    step = np.abs(values).max(axis=1, keepdims=True) / (zero - 1)
    codes = (np.rint(values / step) + zero).astype(np.uint8)

    def pack(fields: np.ndarray, bits: int, run: int) -> np.ndarray:
        """Each `run` of fields takes the next `bits` bits of the same `run` bytes."""
        shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
        return np.bitwise_or.reduce(fields.reshape(count, -1, len(shifts), run) << shifts, axis=2).reshape(count, -1)

    scale = step.astype(np.float16).view(np.uint8)
    if kind == Type.Q4_K:  # These twelve bytes give every sub-block a scale of 1 and a minimum of 8.
        sub_scales = np.tile(np.repeat(np.uint8([0x01, 0x08, 0x81]), 4), (count, 1))
        return np.hstack([scale, scale, sub_scales, pack(codes, 4, 32)])
    return np.hstack([pack(codes & 15, 4, 64), pack(codes >> 4, 2, 32), np.ones((count, 16), np.uint8), scale])


@cache
def pool(kind: Type, deviation: float) -> np.ndarray:
    """The blocks as bytes. Up to their scale and rounding, every pool holds the same normal values."""
    return encode(deviation * np.random.default_rng(0).standard_normal((POOL_SIZE, BLOCK), np.float32), kind)


def draw_blocks(name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Indices into the pool for a matrix, [rows, blocks a row]. They are all different if the pool is large enough."""
    rows, blocks = math.prod(shape[:-1]), shape[-1] // BLOCK
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return random.choice(POOL_SIZE, (rows, blocks), replace=rows * blocks > POOL_SIZE)


def predecessors(vocabulary: int, accuracy: float) -> np.ndarray:
    """For each token, the one after which the head chooses it. Only this share of the words follow in order."""
    tokens = np.arange(vocabulary)
    words = tokens[FIRST_WORD:]
    words[:] = np.roll(words, 1)
    wrong = np.random.default_rng(0).permutation(len(words))[: round((1 - accuracy) * len(words))]
    words[wrong] = words[np.roll(wrong, 1)]
    return tokens


@dataclass(frozen=True)
class RandomGguf:
    model: Model
    format: str
    accuracy: float = 1.0

    @property
    def nbytes(self) -> int:
        return sum(_size(shape, kind) for _, shape, kind in self._tensors())

    def write(self, path: Path) -> None:
        self._write_header(path)
        with path.open("ab") as file:
            for name, shape, kind in self._tensors():
                file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
                file.writelines(self._chunks(name, shape, kind))
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

    def _write_header(self, path: Path) -> None:
        model = self.model
        writer = gguf.GGUFWriter(path, model.architecture)
        metadata = model.metadata | {
            "block_count": len(model.layers),
            "embedding_length": model.hidden,
            "context_length": 32_768,
            "attention.layer_norm_rms_epsilon": 1e-6,
        }
        for key, value in metadata.items():
            kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{model.architecture}.{key}", value, kind)
        _add_vocabulary(writer, model.vocabulary)
        for name, shape, kind in self._tensors():
            stored = name if name.endswith(("ssm_a", ".bias")) else f"{name}.weight"
            writer.add_tensor_info(stored, shape, np.dtype(np.float32), _size(shape, kind), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        writer.close()

    def _tensors(self) -> Iterator[tuple[str, tuple[int, ...], Type]]:
        for name, shape in (self.model.tensors | {"output_norm": (self.model.hidden,)}).items():
            yield name, shape, self._type(name, shape, layer=0)
        for index, layer in enumerate(self.model.layers):
            for name, shape in layer.items():
                yield f"blk.{index}.{name}", shape, self._type(name, shape, index)

    def _type(self, name: str, shape: tuple[int, ...], layer: int) -> Type:
        """Q4_K_M gives 6 bits to the head, and in half of the layers to the values and the MLP's output."""
        if _is_constant(name, shape) or name == "ffn_gate_inp":
            return Type.F32
        if self.format != "Q4_K_M":
            return Type[self.format]
        head, depth = "output" if self.model.counts else "token_embd", len(self.model.layers)
        is_finer_layer = not depth // 8 <= layer < 7 * depth // 8 or (layer - depth // 8) % 3 == 2
        return Type.Q6_K if name == head or (is_finer_layer and name.startswith(("attn_v", "ffn_down"))) else Type.Q4_K

    def _chunks(self, name: str, shape: tuple[int, ...], kind: Type) -> Iterator[np.ndarray]:
        if _is_constant(name, shape):
            yield np.full(shape, -0.5 if name.endswith("ssm_a") else 1, np.float32)
            return
        if name == "output":  # A token's row is the embedding of the token before it.
            blocks = draw_blocks("token_embd", shape)[predecessors(shape[0], self.accuracy)]
        else:
            blocks = draw_blocks(name, shape)
        source = pool(kind, self._deviation(name, inputs=shape[-1]))
        for chunk in np.array_split(blocks.ravel(), math.ceil(blocks.size / CHUNK_BLOCKS)):
            yield source.take(chunk, axis=0)

    def _deviation(self, name: str, inputs: int) -> float:
        """Most matrices are scaled so that their outputs are about as large as their inputs."""
        if name == "output":
            return NEXT_TOKEN_LOGIT / inputs
        if name == "token_embd" and self.model.counts:
            return 1
        return (BRANCH_GAIN if name.endswith(BRANCH_OUTPUTS) else 1) / math.sqrt(inputs)


def _is_constant(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or name.endswith("ssm_conv1d")


def _size(shape: tuple[int, ...], kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(shape, kind))


def _add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + [f"t{index}" for index in range(FIRST_WORD, size)])
    writer.add_token_types(types + [gguf.TokenType.NORMAL] * (size - FIRST_WORD))
    writer.add_token_scores([0.0] * size)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--format", choices=FORMATS, default="Q8_0")
    arguments = parser.parse_args()
    RandomGguf(MODELS[arguments.model], arguments.format).write(arguments.file)


if __name__ == "__main__":
    main()
