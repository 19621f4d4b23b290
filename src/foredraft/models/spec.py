"""A description of a model, layer by layer. It holds everything that differs between families, and no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from foredraft.checkpoints.quantized.scheme import QuantizationConfig
from foredraft.errors import ForedraftError
from foredraft.models.names import TensorNames
from foredraft.models.rope import Rope
from foredraft.ops.cache_spec import CacheSpec, LayerCache, RecurrentCache
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Activation
from foredraft.params import check_int


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    """The factor on the products of queries and keys, usually 1 / sqrt(head_dim)."""
    rope: Rope | None
    window: int | None = None
    """The size of the sliding window, if the layer has one."""
    qk_norm: bool = False
    """Whether each head of the queries and of the keys is normalised before RoPE."""
    qk_norm_weights: bool = True
    value_norm: bool = False
    """Whether each head of the values is normalised, without weights."""
    values_from_keys: bool = False
    """Whether the key projection also gives the values."""
    kv_from: int | None = None
    """The layer whose keys and values this one reads, if it has none of its own."""
    gated: bool = False
    """Whether the result is multiplied by the sigmoid of a gate, whose projection may be part of the queries'."""
    sinks: bool = False
    growth: float = 0.0
    growth_period: int = 1
    """See `AttentionOptions` for these three."""
    qkv_bias: bool = False
    out_bias: bool = False
    input_size: int | None = None
    """The width of what the queries, keys and values are made from, if that is not the normalised hidden state."""

    @property
    def cache(self) -> LayerCache | None:
        return LayerCache(self.kv_heads, self.head_dim, self.window) if self.kv_from is None else None


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    """LFM2's gated convolution; see `Ops.short_conv`."""

    width: int
    taps: int
    bias: bool

    @property
    def cache(self) -> RecurrentCache:
        return RecurrentCache(self.width, self.taps)


@dataclass(frozen=True, kw_only=True)
class GatedDelta:
    """Gated DeltaNet; see `Ops.gated_delta`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    from_llama_cpp: bool = False
    """llama.cpp's converter tiles the value heads (see `DeltaRule`), and stores -exp(A_log) in place of A_log."""

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def cache(self) -> RecurrentCache:
        state = self.value_heads, self.key_dim, self.value_dim
        return RecurrentCache(self.channels + 2 * self.value_heads, self.taps, state)


@dataclass(frozen=True, kw_only=True)
class MLP:
    """Computes down(activation(gate(x)) * up(x))."""

    intermediate_size: int
    activation: Activation = "silu"
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MoE:
    """A mixture of experts; see `Routing`."""

    expert: MLP
    """If the experts have biases, so has the router."""
    experts: int
    top_k: int
    renormalize: bool = True
    interleaved: bool = False
    """Whether a tensor that fuses the gate and up projections alternates between them, as gpt-oss's does."""
    shared: MLP | None = None
    """An expert that every token uses, weighted by the sigmoid of a logit of its own."""


@dataclass(frozen=True, kw_only=True)
class MLPBesideMoE:
    """Gemma 4's mixture: an MLP and experts side by side, each with norms of its own."""

    mlp: MLP
    moe: MoE


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Each of a layer's two blocks updates the hidden state as x + residual_scale * post_norm(block(norm(x)))."""

    mixer: Attention | ShortConv | GatedDelta
    """The block that mixes information between tokens."""
    ffn: MLP | MoE | MLPBesideMoE
    post_norms: bool = False
    post_norm_eps: float | None = None
    """The epsilon of those norms, if it is not the model's `norm_eps`."""
    residual_scale: float = 1.0
    scaled: bool = False
    """Whether the layer's output is multiplied by a learnt number."""

    @property
    def attention(self) -> Attention:
        """The mixer, for a caller that knows it to be attention."""
        assert isinstance(self.mixer, Attention)
        return self.mixer

    @property
    def moe(self) -> MoE | None:
        return self.ffn.moe if isinstance(self.ffn, MLPBesideMoE) else self.ffn if isinstance(self.ffn, MoE) else None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    architecture: str
    """The family's key in `FAMILIES`, which is `model_type` in config.json."""
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    mtp_layer: LayerSpec | None = None
    """The layer of a multi-token prediction (MTP) head, if the config says that the checkpoint has one."""
    per_layer_size: int = 0
    """The width of the input that each layer gets from an embedding of its own, as in the small Gemma 4 models."""
    norm_eps: float
    norm_offset: float = 0.0
    """What every RMSNorm adds to its stored weights before it multiplies by them."""
    final_norm_has_offset: bool = True
    embedding_norm: bool = False
    """Whether each token's embedding is normalised, without weights."""
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    """With a cap c, the logits are c * tanh(logits / c)."""
    tied_head: bool
    max_positions: int
    names: TensorNames = field(default_factory=TensorNames)
    dtype: DType
    """The type of the weights according to config.json, for estimates before the download."""
    quantization: QuantizationConfig | None = None
    """Which layers are quantised instead, and how, if the model is in safetensors."""
    eos_token_ids: frozenset[int]
    suppress_tokens: tuple[int, ...] = ()
    """The tokens that the model must never write, such as those that stand for images."""
    sampling_defaults: Mapping[str, float]
    """The model's recommended settings, keyed by the field names of `SamplingParams`."""

    @property
    def cache(self) -> CacheSpec:
        return tuple(layer.mixer.cache for layer in self.layers)

    def cache_layer(self, index: int) -> int:
        """The layer whose cache this one reads, which is usually itself."""
        mixer = self.layers[index].mixer
        return mixer.kv_from if isinstance(mixer, Attention) and mixer.kv_from is not None else index

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def sliding_window(self) -> int | None:
        """The smallest window of any layer."""
        return min((attention.window for attention in self.attentions if attention.window), default=None)

    def context_limit(self, requested: int | None) -> int:
        """The context length to run with: `requested`, or else the longest in which a short text comes out right."""
        if requested is not None and check_int("max_context", requested, 1) > self.max_positions:
            raise ForedraftError(
                f"max_context {requested} is beyond the model's context length; use at most {self.max_positions}."
            )
        return requested or self.short_context or self.max_positions

    @property
    def short_context(self) -> int | None:
        """The context beyond which LongRoPE changes to its long factors, if the model has a longer one."""
        lengths = (each.rope.short_context for each in self.attentions if each.rope)
        return min((length for length in lengths if 0 < length < self.max_positions), default=None)

    def within(self, context: int) -> "ModelSpec":
        """The model for contexts up to this long. It has no window that is as long, and the RoPE that suits them."""

        def fitted(layer: LayerSpec) -> LayerSpec:
            if not isinstance(mixer := layer.mixer, Attention):
                return layer
            window = mixer.window if mixer.window and mixer.window < context else None
            return replace(layer, mixer=replace(mixer, window=window, rope=mixer.rope and mixer.rope.within(context)))

        short = self.short_context
        positions = short if short and context <= short else self.max_positions
        return replace(self, layers=tuple(map(fitted, self.layers)), max_positions=positions)

    def mtp_spec(self) -> "ModelSpec":
        """The MTP head as a model of one layer."""
        assert self.mtp_layer
        own = self.names
        names = replace(own, layers=own.mtp_layers, first_layer=own.mtp_first_layer, final_norm=own.mtp_norm)
        return replace(self, layers=(self.mtp_layer,), mtp_layer=None, names=names)
