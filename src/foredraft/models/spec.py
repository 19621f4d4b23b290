"""A description of a model, layer by layer. It holds everything that differs between families, and no weights."""

from collections.abc import Mapping
from dataclasses import dataclass

from foredraft.errors import ForedraftError
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Activation, CacheSpec, LayerCache
from foredraft.params import check_int


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """The factor on the products of queries and keys, usually 1 / sqrt(head_dim)."""
    rope: tuple[float, ...] | None
    """RoPE's radians per position for each of the head_dim / 2 pairs, or None if the layer has no RoPE."""
    window: int | None = None
    """The size of the sliding window, if the layer has one."""
    qk_norm: bool = False
    """Whether each head of the queries and of the keys is normalised before RoPE."""
    qkv_bias: bool = False
    out_bias: bool = False
    input_size: int | None = None
    """The width of what the queries, keys and values are made from, if that is not the normalised hidden state."""

    @property
    def cache(self) -> LayerCache:
        return LayerCache(self.kv_heads, self.head_dim, self.window)


@dataclass(frozen=True, kw_only=True)
class MLP:
    """Computes down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    activation: Activation = "silu"
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Each of a layer's two blocks updates the hidden state as x + residual_scale * post_norm(block(norm(x)))."""

    mixer: Attention
    """The block that mixes information between tokens."""
    ffn: MLP
    post_norms: bool = False
    residual_scale: float = 1.0


@dataclass(frozen=True, kw_only=True)
class TensorNames:
    """Where a checkpoint keeps each part, without ".weight" or ".bias". The defaults are transformers' for Llama."""

    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    """A part of layer i is named "{layers}.{i}.{part}", with one of the parts below."""
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str = "self_attn.q_norm"
    key_norm: str = "self_attn.k_norm"
    out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    post_attention_norm: str = ""
    """This and the next are read only for a layer with `post_norms`."""
    post_mlp_norm: str = ""

    def in_layer(self, index: int, part: str) -> str:
        return f"{self.layers}.{index}.{part}"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    """The family's key in `FAMILIES`, which is `model_type` in config.json."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    norm_offset: float = 0.0
    """What every RMSNorm adds to its stored weights before it multiplies by them."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    tied_head: bool
    max_positions: int
    names: TensorNames = TensorNames()
    dtype: DType
    """The type of the weights according to config.json, for estimates before the download."""
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, float]
    """The model's recommended settings, keyed by the field names of `SamplingParams`."""

    @property
    def cache(self) -> CacheSpec:
        return tuple(layer.mixer.cache for layer in self.layers)

    @property
    def sliding_window(self) -> int | None:
        """The smallest window of any layer. In a context up to this long, such layers see everything."""
        return min((layer.window for layer in self.cache if layer.window), default=None)

    def context_limit(self, requested: int | None) -> int:
        """The context length to run with: `requested`, or else the longest that the model allows."""
        limit = min(self.max_positions, self.sliding_window or self.max_positions)
        if requested is None:
            return limit
        if check_int("max_context", requested, 1) > limit:
            bound = "sliding window" if limit < self.max_positions else "context length"
            raise ForedraftError(f"max_context {requested} is beyond the model's {bound}; use at most {limit}.")
        return requested
