"""The weights of a decoder, and the one place that says which tensors they are made from."""

import logging
import math
from dataclasses import dataclass
from itertools import islice

import numpy as np

from foredraft.checkpoints.packed import open_packed
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.models.blocks.attention import AttentionWeights, load_attention
from foredraft.models.blocks.feed_forward import FeedForward, load_feed_forward
from foredraft.models.blocks.per_layer import PerLayerBranch, PerLayerTables, load_branch, load_tables
from foredraft.models.blocks.recurrent import DeltaWeights, ShortConvWeights, load_delta, load_short_conv
from foredraft.models.loaders import CheckpointLoader, ShapeRecorder, WeightLoader
from foredraft.models.spec import GatedDelta, LayerSpec, ModelSpec, ShortConv
from foredraft.models.strays import refuse_strays
from foredraft.models.views import with_views
from foredraft.ops.protocol import Backend, Matrix, Norm
from foredraft.params import Quantization

Mixer = AttentionWeights | ShortConvWeights | DeltaWeights


@dataclass(frozen=True, kw_only=True)
class Layer:
    spec: LayerSpec
    attention_norm: Norm
    mixer: Mixer
    post_attention_norm: Norm | None
    mlp_norm: Norm
    ffn: FeedForward
    post_mlp_norm: Norm | None
    per_layer: PerLayerBranch | None
    scale: float
    """What the layer's output is multiplied by."""

    @property
    def attention(self) -> AttentionWeights:
        """The mixer, for a caller that knows it to be attention."""
        assert isinstance(self.mixer, AttentionWeights)
        return self.mixer

    @property
    def nbytes(self) -> int:
        return self.mixer.nbytes + self.ffn.nbytes + (self.per_layer.nbytes if self.per_layer else 0)

    @property
    def active_bytes(self) -> int:
        """The bytes that one token reads, which leaves out the experts that it does not choose."""
        return self.nbytes - self.ffn.nbytes + self.ffn.active_bytes


@dataclass(frozen=True)
class Weights:
    layers: list[Layer]
    norm: Norm
    head: Matrix
    embedding: Matrix
    """This is the same object as `head` when the two are tied."""
    per_layer: PerLayerTables | None
    embedding_norm: Norm | None = None

    @property
    def pass_bytes(self) -> int:
        """The bytes that a pass of one row reads."""
        projection = self.per_layer.projection.nbytes if self.per_layer else 0
        return sum(layer.active_bytes for layer in self.layers) + self.head.nbytes + projection

    @property
    def nbytes(self) -> int:
        tables = {self.head, self.embedding}
        if self.per_layer:
            tables |= {self.per_layer.embedding, self.per_layer.projection}
        return sum(part.nbytes for part in self.layers) + sum(table.nbytes for table in tables)


def load_weights(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    backend: Backend,
    *,
    quantize: Quantization | None,
    layers: range | None = None,
) -> Weights:
    """Load all layers, or only some and no per-layer tables. A whole quantised model goes through the packed cache."""
    shapes, viewed = tensor_shapes(spec), with_views(checkpoint, spec)
    quantized = quantize or any(viewed.storage(name).quantized for name in shapes)
    refuse_strays(spec, viewed, shapes, checkpoint.model_name)
    packed = open_packed(checkpoint.paths, shapes, quantize, backend) if quantized and not layers else None
    if packed and not packed.complete:
        logging.getLogger("foredraft").info(
            "Packing the weights of %s, for this and later starts.", checkpoint.model_name
        )
    loader = CheckpointLoader(spec, checkpoint, backend, quantize=quantize, packed=packed)
    weights = load_with(loader, head_name(spec, checkpoint), layers)
    if packed and not packed.complete:
        packed.save()
    return weights


def tensor_shapes(spec: ModelSpec) -> dict[str, list[int]]:
    """The name and shape of every tensor that the model needs. A tied head is listed once, as the embedding."""
    recorder = ShapeRecorder(spec)
    load_with(recorder, head_name(spec, None))
    return recorder.shapes


def parameter_count(spec: ModelSpec) -> int:
    return sum(map(math.prod, tensor_shapes(spec).values()))


def active_parameter_count(spec: ModelSpec) -> int:
    """This leaves out the experts that a token does not choose, and the table of per-layer inputs."""
    idle = sum((moe.experts - moe.top_k) * moe.expert.intermediate_size for layer in spec.layers if (moe := layer.moe))
    per_layer_table = spec.vocab_size * len(spec.layers) * spec.per_layer_size
    return parameter_count(spec) - 3 * idle * spec.hidden_size - per_layer_table


def load_with(loader: WeightLoader, head_name: str, layers: range | None = None) -> Weights:
    """Matrices are made in the order in which a pass reads them, so that they lie in that order in memory."""
    spec, embedding_name = loader.spec, loader.spec.names.embedding
    loaded = [load_layer(loader, index) for index in layers or range(len(spec.layers))]
    head = loader.matrix({head_name: spec.vocab_size}, spec.hidden_size)
    tied = head_name == embedding_name
    embedding = head if tied else loader.matrix({embedding_name: spec.vocab_size}, spec.hidden_size)
    per_layer = load_tables(loader) if spec.per_layer_size and not layers else None
    embedding_norm = loader.weightless_norm(spec.hidden_size) if spec.embedding_norm else None
    return Weights(loaded, load_final_norm(loader), head, embedding, per_layer, embedding_norm)


def load_final_norm(loader: WeightLoader) -> Norm:
    """The head has no bias, so scaling the weights of the norm before it scales the logits at no cost."""
    spec = loader.spec
    norm = loader.norm(spec.names.final_norm, spec.hidden_size)
    weight = norm.weight if spec.final_norm_has_offset else norm.weight - spec.norm_offset
    return Norm(weight * spec.logit_scale, norm.eps)


def load_layer(loader: WeightLoader, index: int, *, fuses_norms: bool = True) -> Layer:
    """`fuses_norms` promises that each norm is applied by the `linear` that reads it, as in `LayerRunner`."""
    names, hidden, spec = loader.spec.names, loader.spec.hidden_size, loader.spec.layers[index]

    def norm(part: str) -> Norm:
        return loader.norm(names.in_layer(index, part), hidden)

    def post_norm(part: str) -> Norm | None:
        return Norm(norm(part).weight, spec.post_norm_eps or loader.spec.norm_eps) if spec.post_norms else None

    return Layer(
        spec=spec,
        attention_norm=(attention_norm := norm(names.attention_norm)),
        mixer=_load_mixer(loader, index, attention_norm if fuses_norms else None),
        post_attention_norm=post_norm(names.post_attention_norm),
        mlp_norm=(mlp_norm := norm(names.mlp_norm)),
        ffn=load_feed_forward(loader, index, mlp_norm if fuses_norms else None),
        post_mlp_norm=post_norm(names.post_mlp_norm),
        per_layer=load_branch(loader, index) if loader.spec.per_layer_size else None,
        scale=float(loader.array(names.in_layer(index, names.layer_scale), [1])[0]) if spec.scaled else 1.0,
    )


def _load_mixer(loader: WeightLoader, index: int, fed_by: Norm | None) -> Mixer:
    match spec := loader.spec.layers[index].mixer:
        case ShortConv():
            return load_short_conv(loader, index, spec, fed_by)
        case GatedDelta():
            return load_delta(loader, index, spec, fed_by)
    return load_attention(loader, index, fed_by)


def head_name(spec: ModelSpec, checkpoint: Checkpoint | None, *, chunks: int | None = None) -> str:
    """Some checkpoints claim a tied head and store one that was trained apart. transformers then uses that.

    For an estimate it is enough to compare the first few `chunks` of the two.
    """
    head, embedding = spec.names.head, spec.names.embedding
    if spec.tied_head and checkpoint and f"{head}.weight" in checkpoint:
        both = (
            checkpoint.read_chunks(f"{name}.weight", [spec.vocab_size, spec.hidden_size]) for name in (head, embedding)
        )
        if not all(np.array_equal(one, other) for (_, one), (_, other) in islice(zip(*both, strict=False), chunks)):
            return head
    return embedding if spec.tied_head else head
