"""A decoder's weights, moved from a checkpoint into a back end's layout a few megabytes at a time."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Protocol, TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.checkpoints.packed import PackedFile, open_packed
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.models.config import ModelConfig
from foredraft.ops.cpu.backend import PackedMatrix
from foredraft.ops.protocol import Backend, Matrix, Norm, Quantization, Storage

EMBEDDING = "model.embed_tokens"
_FED_BY = {"self_attn.q_proj": "input_layernorm", "mlp.gate_proj": "post_attention_layernorm"}
_QUANTIZED_BYTES = {"int8": 34 / 32, "int4": 18 / 32}  # a weight, with its share of a scale


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    out: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (self.qkv, self.out, self.gate_up, self.down))


class Projectors(TypedDict):
    """The parts of a layer that make its attention."""

    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    out: Matrix


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    norm: Norm
    head: Matrix
    embedding: Matrix
    """The same object as `head` when the two are tied."""

    @property
    def pass_bytes(self) -> int:
        """What one pass reads."""
        return sum(layer.nbytes for layer in self.layers) + self.head.nbytes

    @property
    def nbytes(self) -> int:
        return self.pass_bytes + (0 if self.embedding is self.head else self.embedding.nbytes)


class WeightLoader(Protocol):
    """Makes the parts of a model from named tensors."""

    def norm(self, name: str, size: int) -> Norm: ...

    def matrix(
        self, names: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False, exact: bool = False
    ) -> Matrix:
        """Stack the named layers, each with its number of outputs. An `exact` one is never quantised."""


class CheckpointLoader:
    """`quantize` is for weights that are stored as floats. Others stay as they are, if the back end can hold them."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        backend: Backend,
        *,
        quantize: Quantization | None,
        norm_eps: float,
        packed: PackedFile | None = None,
    ) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self._quantize = quantize
        self._packed = packed
        self._norm_eps = norm_eps

    def norm(self, name: str, size: int) -> Norm:
        return Norm(self._checkpoint.read(f"{name}.weight", [size]), self._norm_eps)

    def matrix(
        self, names: dict[str, int], inputs: int, *, bias: bool = False, gated: bool = False, exact: bool = False
    ) -> Matrix:
        checkpoint, storage = self._checkpoint, self._storage(names, exact)
        read = checkpoint.read_stored if isinstance(storage, str) else checkpoint.read_chunks
        chunks = [read(f"{name}.weight", [size, inputs]) for name, size in names.items()]
        outputs = sum(names.values()) // (1 + gated)
        ready = self._packed if self._packed and self._packed.complete else None
        result = (ready.take if ready else self._backend.matrix)(outputs, inputs, storage, gated=gated)
        if isinstance(result, PackedMatrix) and isinstance(storage, str) and (norm := self._norm_before(names)):
            result.fold_norm_scales(self.norm(norm, inputs))
        if not ready:
            offset = 0
            for part, size in zip(chunks, names.values(), strict=True):
                for first_row, rows in part:
                    result.load(offset + first_row, rows)
                offset += size
            if self._packed:
                self._packed.add(result)
        if bias:
            result.load_bias(torch.cat([checkpoint.read(f"{name}.bias", [size]) for name, size in names.items()]))
        return result

    def some_rows(self, name: str, shape: list[int], chosen: NDArray[np.int64]) -> Matrix:
        """A layer with only the chosen outputs, which are given in rising order."""
        result = self._backend.matrix(len(chosen), shape[1], self._storage([name], False))
        for first_row, rows in self._checkpoint.read_chunks(f"{name}.weight", shape):
            begin, end = np.searchsorted(chosen, [first_row, first_row + len(rows)]).tolist()
            if begin < end:
                result.load(begin, rows[chosen[begin:end] - first_row])
        return result

    def _norm_before(self, names: Collection[str]) -> str | None:
        """The one that always feeds these layers, unless their weights are quantised already."""
        if any(isinstance(self._checkpoint.storage(f"{name}.weight"), str) for name in names):
            return None
        norms = (name.replace(part, norm) for name in names for part, norm in _FED_BY.items() if name.endswith(part))
        return next((norm for norm in norms if f"{norm}.weight" in self._checkpoint), None)

    def _storage(self, names: Iterable[str], exact: bool) -> Storage:
        def of(name: str) -> Storage:
            stored = self._checkpoint.storage(f"{name}.weight")
            if isinstance(stored, str) and self._backend.quantizes:
                return stored
            if exact or not self._quantize:
                return self._checkpoint.dtype(f"{name}.weight")
            return "int8" if name in (EMBEDDING, "lm_head") else self._quantize  # these suffer most from 4 bits

        kinds = set(map(of, names))
        return kinds.pop() if len(kinds) == 1 else "int8" if kinds & {"int8", "int4"} else torch.float32


def estimate_bytes(parameters: int, config: ModelConfig, quantize: Quantization | None) -> float:
    """Of a model's weights, before they are read."""
    if quantize is None:
        return parameters * config.dtype_bytes
    tables = min(parameters, (1 if config.tied_head else 2) * config.vocab_size * config.hidden_size)
    return tables * _QUANTIZED_BYTES["int8"] + (parameters - tables) * _QUANTIZED_BYTES[quantize]


def load_weights(
    config: ModelConfig,
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    quantize: Quantization | None,
    layers: range | None = None,
) -> Weights:
    """Of all layers, or of some. Matrices are made in the order that a pass reads them."""
    hidden, vocabulary = config.hidden_size, config.vocab_size
    quantized = quantize or isinstance(checkpoint.storage("model.layers.0.mlp.up_proj.weight"), str)
    packed = open_packed(checkpoint.paths, config, quantize, backend) if quantized and not layers else None
    loader = CheckpointLoader(checkpoint, backend, quantize=quantize, norm_eps=config.norm_eps, packed=packed)
    loaded = [load_layer(loader, config, f"model.layers.{index}") for index in layers or range(config.layers)]
    name = head_name(config, checkpoint)
    head = loader.matrix({name: vocabulary}, hidden)
    embedding = head if name == EMBEDDING else loader.matrix({EMBEDDING: vocabulary}, hidden)
    if packed and not packed.complete:
        packed.save()
    return Weights(loaded, loader.norm("model.norm", hidden), head, embedding)


def load_layer(parts: WeightLoader, config: ModelConfig, name: str) -> Layer:
    hidden, inner = config.hidden_size, config.intermediate_size
    gate_up = {f"{name}.mlp.gate_proj": inner, f"{name}.mlp.up_proj": inner}
    return Layer(
        attention_norm=parts.norm(f"{name}.input_layernorm", hidden),
        **load_projectors(parts, config, name),
        mlp_norm=parts.norm(f"{name}.post_attention_layernorm", hidden),
        gate_up=parts.matrix(gate_up, hidden, bias=config.mlp_bias, gated=True),
        down=parts.matrix({f"{name}.mlp.down_proj": hidden}, inner, bias=config.mlp_bias),
    )


def load_projectors(parts: WeightLoader, config: ModelConfig, layer: str) -> Projectors:
    hidden, name = config.hidden_size, f"{layer}.self_attn"
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
    return Projectors(
        qkv=parts.matrix(qkv, hidden, bias=config.qkv_bias),
        query_norm=parts.norm(f"{name}.q_norm", config.head_dim) if config.qk_norm else None,
        key_norm=parts.norm(f"{name}.k_norm", config.head_dim) if config.qk_norm else None,
        out=parts.matrix({f"{name}.o_proj": hidden}, queries, bias=config.out_bias),
    )


def head_name(config: ModelConfig, checkpoint: Checkpoint) -> str:
    """Some checkpoints claim a tied head and store one that was trained apart. transformers then uses that."""
    if config.tied_head and "lm_head.weight" in checkpoint:
        shape = [config.vocab_size, config.hidden_size]
        both = (checkpoint.read_chunks(f"{name}.weight", shape) for name in ("lm_head", EMBEDDING))
        if not all(torch.equal(head, embedding) for (_, head), (_, embedding) in zip(*both, strict=False)):
            return "lm_head"
    return EMBEDDING if config.tied_head else "lm_head"
