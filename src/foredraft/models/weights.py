"""The weights of a decoder, and the one place that says which tensors they are made from."""

import math
from dataclasses import dataclass

import numpy as np

from foredraft.checkpoints.packed import open_packed
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.models.loaders import CheckpointLoader, Projections, ShapeRecorder, WeightLoader
from foredraft.models.spec import LayerSpec, ModelSpec
from foredraft.ops.dtype import QUANTIZED, DType
from foredraft.ops.protocol import Backend, Matrix, Norm, Quantization


@dataclass(frozen=True, kw_only=True)
class AttentionWeights:
    qkv: list[Matrix]
    """The query, key and value projections. They are one matrix, unless a file stores them in different types."""
    query_norm: Norm | None
    key_norm: Norm | None
    out: Matrix

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in (*self.qkv, self.out))


@dataclass(frozen=True, kw_only=True)
class Layer:
    spec: LayerSpec
    attention_norm: Norm
    attention: AttentionWeights
    post_attention_norm: Norm | None
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix
    post_mlp_norm: Norm | None

    @property
    def nbytes(self) -> int:
        return self.attention.nbytes + self.gate_up.nbytes + self.down.nbytes


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    norm: Norm
    head: Matrix
    embedding: Matrix
    """This is the same object as `head` when the two are tied."""

    @property
    def pass_bytes(self) -> int:
        """The bytes that one pass reads."""
        return sum(layer.nbytes for layer in self.layers) + self.head.nbytes

    @property
    def nbytes(self) -> int:
        return self.pass_bytes + (0 if self.embedding is self.head else self.embedding.nbytes)


def load_weights(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    quantize: Quantization | None,
    layers: range | None = None,
) -> Weights:
    """Load all layers, or only some. A whole quantised model goes through the packed-weights cache."""
    quantized = quantize or checkpoint.storage(f"{spec.names.in_layer(0, spec.names.up)}.weight").quantized
    packed = open_packed(checkpoint.paths, tensor_shapes(spec), quantize, backend) if quantized and not layers else None
    loader = CheckpointLoader(spec, checkpoint, backend, quantize=quantize, packed=packed)
    weights = _load(loader, layers or range(len(spec.layers)), head_name(spec, checkpoint))
    if packed and not packed.complete:
        packed.save()
    return weights


def tensor_shapes(spec: ModelSpec) -> dict[str, list[int]]:
    """The name and shape of every tensor that the model needs. A tied head is listed once, as the embedding."""
    recorder = ShapeRecorder(spec)
    _load(recorder, range(len(spec.layers)), spec.names.embedding if spec.tied_head else spec.names.head)
    return recorder.shapes


def parameter_count(spec: ModelSpec) -> int:
    return sum(map(math.prod, tensor_shapes(spec).values()))


def estimate_bytes(parameters: int, spec: ModelSpec, quantize: Quantization | None) -> float:
    """The memory that a model's weights will take, before any of them is read."""
    if quantize is None:
        return parameters * spec.dtype.bytes_per_weight
    tables = min(parameters, (1 if spec.tied_head else 2) * spec.vocab_size * spec.hidden_size)
    return tables * DType.Q8_0.bytes_per_weight + (parameters - tables) * QUANTIZED[quantize].bytes_per_weight


def _load(loader: WeightLoader, layers: range, head_name: str) -> Weights:
    """Matrices are made in the order in which a pass reads them, so that they lie in that order in memory."""
    spec, embedding_name = loader.spec, loader.spec.names.embedding
    loaded = [load_layer(loader, index) for index in layers]
    head = loader.matrix({head_name: spec.vocab_size}, spec.hidden_size)
    tied = head_name == embedding_name
    embedding = head if tied else loader.matrix({embedding_name: spec.vocab_size}, spec.hidden_size)
    return Weights(loaded, load_final_norm(loader), head, embedding)


def load_final_norm(loader: WeightLoader) -> Norm:
    """The head has no bias, so scaling the weights of the norm before it scales the logits at no cost."""
    spec = loader.spec
    norm = loader.norm(spec.names.final_norm, spec.hidden_size)
    return Norm(norm.weight * spec.logit_scale, norm.eps)


def load_layer(loader: WeightLoader, index: int, *, fuses_norms: bool = True) -> Layer:
    """`fuses_norms` promises that each norm is applied by the `linear` that reads it, as in `LayerRunner`."""
    names, hidden, spec = loader.spec.names, loader.spec.hidden_size, loader.spec.layers[index]

    def norm(part: str) -> Norm:
        return loader.norm(names.in_layer(index, part), hidden)

    inner, bias = spec.ffn.intermediate_size, spec.ffn.bias
    gate_up = {names.in_layer(index, part): inner for part in (names.gate, names.up)}
    return Layer(
        spec=spec,
        attention_norm=(attention_norm := norm(names.attention_norm)),
        attention=load_attention(loader, index, attention_norm if fuses_norms else None),
        post_attention_norm=norm(names.post_attention_norm) if spec.post_norms else None,
        mlp_norm=(mlp_norm := norm(names.mlp_norm)),
        gate_up=loader.matrix(gate_up, hidden, bias=bias, gated=True, fed_by=mlp_norm if fuses_norms else None),
        down=loader.matrix({names.in_layer(index, names.down): hidden}, inner, bias=bias),
        post_mlp_norm=norm(names.post_mlp_norm) if spec.post_norms else None,
    )


def load_attention(loader: WeightLoader, index: int, fed_by: Norm | None = None) -> AttentionWeights:
    names, hidden, spec = loader.spec.names, loader.spec.hidden_size, loader.spec.layers[index].mixer

    def head_norm(part: str) -> Norm | None:
        return loader.norm(names.in_layer(index, part), spec.head_dim) if spec.qk_norm else None

    queries = spec.heads * spec.head_dim
    qkv = {names.in_layer(index, names.query): queries, **_key_value_projections(loader.spec, index)}
    return AttentionWeights(
        qkv=loader.segments(
            qkv, spec.input_size or hidden, bias=spec.qkv_bias, fed_by=None if spec.input_size else fed_by
        ),
        query_norm=head_norm(names.query_norm),
        key_norm=head_norm(names.key_norm),
        out=loader.matrix({names.in_layer(index, names.out): hidden}, queries, bias=spec.out_bias),
    )


def load_keys_values(loader: WeightLoader, index: int) -> list[Matrix]:
    """A layer's key and value projections without its queries, for rows that only write to the KV cache."""
    spec, attention = loader.spec, loader.spec.layers[index].mixer
    inputs = attention.input_size or spec.hidden_size
    return loader.segments(_key_value_projections(spec, index), inputs, bias=attention.qkv_bias)


def _key_value_projections(spec: ModelSpec, index: int) -> Projections:
    names, attention = spec.names, spec.layers[index].mixer
    return {names.in_layer(index, part): attention.kv_heads * attention.head_dim for part in (names.key, names.value)}


def head_name(spec: ModelSpec, checkpoint: Checkpoint) -> str:
    """Some checkpoints claim a tied head and store one that was trained apart. transformers then uses that."""
    head, embedding = spec.names.head, spec.names.embedding
    if spec.tied_head and f"{head}.weight" in checkpoint:
        both = (
            checkpoint.read_chunks(f"{name}.weight", [spec.vocab_size, spec.hidden_size]) for name in (head, embedding)
        )
        if not all(np.array_equal(one, other) for (_, one), (_, other) in zip(*both, strict=False)):
            return head
    return embedding if spec.tied_head else head
