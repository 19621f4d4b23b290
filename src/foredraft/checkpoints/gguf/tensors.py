"""Tensors from a GGUF file, under transformers' names and with their rows in transformers' order."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import gguf
import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.safetensors import FLOATS, Checkpoint, Entry, read_bytes
from foredraft.errors import ForedraftError
from foredraft.models.config import ModelConfig
from foredraft.ops.protocol import Quantization, QuantizedRows, Storage

ROPE_DIVISORS = "rope_freqs.weight"

_NAMES = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    ROPE_DIVISORS: ROPE_DIVISORS,
}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_MATRICES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_IN_LAYER = re.compile(r"blk\.(\d+)\.(\w+)\.(weight|bias)")
_KEPT: dict[str, Quantization] = {"Q8_0": "int8", "Q4_0": "int4"}
_GROUP = 32


class GgufCheckpoint(Checkpoint):
    _shape_remedy = "convert or download the model again"

    def __init__(self, model_name: str, file: GgufFile, config: ModelConfig) -> None:
        self._model_name, self.paths, self._config = model_name, file.paths, config
        self._entries = {_translate(name, config): _check_type(name, entry) for name, entry in file.tensors.items()}

    @property
    def quantization(self) -> Quantization | None:
        """How most weights of the layers are stored, if not as floats."""
        sizes = Counter[Storage]()
        for name, entry in self._entries.items():
            if name.startswith("model.layers."):
                sizes[self.storage(name)] += math.prod(entry.shape)
        most = max(sizes, key=sizes.__getitem__, default=None)
        return most if isinstance(most, str) else None

    @property
    def widened(self) -> list[str]:
        """The file's types that no matrix holds as they are."""
        return sorted({entry.dtype for entry in self._entries.values()} - FLOATS.keys() - _KEPT.keys())

    def dtype(self, name: str) -> torch.dtype:
        return FLOATS.get(self._entry(name).dtype, torch.float32)

    def storage(self, name: str) -> Storage:
        stored = self._entry(name).dtype
        return FLOATS[stored] if stored in FLOATS else _KEPT.get(stored, "int8")

    def read_stored(self, name: str, shape: Sequence[int]) -> Iterator[tuple[int, torch.Tensor | QuantizedRows]]:
        if self._entry(name).dtype not in _KEPT:
            return self.read_chunks(name, shape)
        return ((first, self._quantized_rows(name, first, count)) for first, count in self._chunks(name, shape))

    def _rows(self, name: str, first: int, count: int) -> torch.Tensor:
        entry, data = self._entries[name], self._row_bytes(name, first, count)
        if entry.dtype in FLOATS:
            return torch.from_numpy(data).view(FLOATS[entry.dtype]).view(count, *entry.shape[1:])
        return torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[entry.dtype]))

    def _quantized_rows(self, name: str, first: int, count: int) -> QuantizedRows:
        """A block is a scale and 32 values. Q4_0 adds 8 to each, and keeps the first 16 in the bytes' low halves."""
        entry = self._entries[name]
        blocks = self._row_bytes(name, first, count).reshape(count, entry.shape[1] // _GROUP, -1)
        scales, values = blocks[..., :2].copy().view(np.float16), blocks[..., 2:]
        if entry.dtype == "Q4_0":
            values = np.concatenate([values & 15, values >> 4], axis=-1) - np.uint8(8)
        return QuantizedRows(np.ascontiguousarray(values).view(np.int8).reshape(count, -1), scales[..., 0])

    def _row_bytes(self, name: str, first: int, count: int) -> NDArray[np.uint8]:
        entry = self._entries[name]
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[entry.dtype]]
        width = math.prod(entry.shape[1:]) // block * block_bytes
        if self._config.architecture != "llama" or not re.search(r"\.[qk]_proj\.", name):
            return read_bytes(entry, first, count, width)
        # transformers rotates row i of a head with row i + head_dim / 2. llama.cpp's converter makes them neighbours.
        size = self._config.head_dim
        head, row = np.divmod(np.arange(first, first + count), size)
        stored = head * size + row % (size // 2) * 2 + row // (size // 2)
        low, high = int(stored.min()), int(stored.max())
        rows: NDArray[np.uint8] = read_bytes(entry, low, high + 1 - low, width)[stored - low]
        return rows


def _translate(name: str, config: ModelConfig) -> str:
    """A tensor that the decoder would ignore is refused, since the model would be another without it."""
    if name in _NAMES:
        return _NAMES[name]
    if (found := _IN_LAYER.fullmatch(name)) and int(found[1]) < config.layers:
        layer, part, kind = found.groups()
        parts = _MATRICES if kind == "bias" else _MATRICES | _NORMS | (_HEAD_NORMS if config.qk_norm else {})
        if part in parts:
            return f"model.layers.{layer}.{parts[part]}.{kind}"
    raise ForedraftError(
        f"The tensor {name} is no part of a plain {config.architecture} model; use a model with the standard layers."
    )


def _check_type(name: str, entry: Entry) -> Entry:
    if entry.dtype not in FLOATS and not (len(entry.shape) == 2 and _can_dequantize(entry.dtype)):
        raise ForedraftError(f"The tensor {name} is in {entry.dtype}, which cannot be read; use a Q8_0 or Q4_0 file.")
    return entry


def _can_dequantize(dtype: str) -> bool:
    kind = gguf.GGMLQuantizationType[dtype]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
