"""Readers for the fields of config.json that most families share. A family's file builds its spec from these."""

from collections.abc import Callable, Sequence

from foredraft.checkpoints.fields import Json, count, flag, malformed, positive, unsupported
from foredraft.models.generation import read_token_ids
from foredraft.models.rope import read_rope
from foredraft.models.spec import MLP, Attention, LayerSpec, ModelSpec, MoE
from foredraft.ops.dtype import DType
from foredraft.ops.protocol import Activation

FULL, SLIDING = "full_attention", "sliding_attention"

MAX_WIDTH = 1 << 17
_MAX_LAYERS = 1024
_MAX_EXPERTS, _MAX_TOP_K, _MAX_TAPS = 4096, 64, 8
_MAX_HEAD_DIM = 4096
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
_DTYPES = {"bfloat16": DType.BF16, "float16": DType.F16, "float32": DType.F32}


def read_model(config: Json, read_layer: Callable[[Json, int], LayerSpec]) -> ModelSpec:
    """`read_layer` is given the config and the index of each layer in turn."""
    layers = count(config, "num_hidden_layers", high=_MAX_LAYERS)
    dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    if dtype not in _DTYPES:
        raise unsupported(f"the dtype {dtype!r}", "bfloat16, float16 or float32 weights")
    return ModelSpec(
        architecture=config["model_type"],
        vocab_size=count(config, "vocab_size"),
        hidden_size=count(config, "hidden_size", high=MAX_WIDTH),
        layers=tuple(read_layer(config, index) for index in range(layers)),
        norm_eps=positive(config, "rms_norm_eps"),
        tied_head=flag(config, "tie_word_embeddings"),
        max_positions=count(config, "max_position_embeddings"),
        dtype=_DTYPES[dtype],
        eos_token_ids=read_token_ids(config, "eos_token_id", config["vocab_size"]),
        sampling_defaults={},
    )


def read_attention(config: Json) -> Attention:
    """Llama's attention: grouped queries, RoPE, no window, and biases if `attention_bias` is set."""
    heads = count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", default=heads)
    head_dim = count(config, "head_dim", default=count(config, "hidden_size") // heads)
    if heads % kv_heads:
        raise malformed("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2 or head_dim > _MAX_HEAD_DIM:
        raise malformed("head_dim", head_dim, f"an even number of at most {_MAX_HEAD_DIM}")
    bias = flag(config, "attention_bias")
    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5,
        rope=read_rope(config, head_dim),
        qkv_bias=bias,
        out_bias=bias,
    )


def read_mlp(
    config: Json, *, bias: bool = False, size: str = "intermediate_size", activation: str = "hidden_act"
) -> MLP:
    """`size` and `activation` name the fields to read."""
    if (function := _ACTIVATIONS.get(str(config[activation]))) is None:
        raise unsupported(f"the activation {config[activation]!r}", f"one of {', '.join(_ACTIVATIONS)}")
    return MLP(intermediate_size=count(config, size), activation=function, bias=bias)


def read_moe(config: Json, expert: MLP, *, top_k: str = "num_experts_per_tok") -> MoE:
    """In the kernels each expert must fill whole panels of a matrix, as those of all published models do."""
    experts = count(config, "num_local_experts" if "num_local_experts" in config else "num_experts", high=_MAX_EXPERTS)
    if expert.intermediate_size % 16 or count(config, "hidden_size") % 32:
        raise unsupported("experts of this size", "a hidden_size that 32 divides, and experts' widths that 16 divides")
    return MoE(expert=expert, experts=experts, top_k=count(config, top_k, high=min(experts, _MAX_TOP_K)))


def read_taps(config: Json, name: str) -> int:
    """The length of a convolution's kernel."""
    return count(config, name, high=_MAX_TAPS)


def read_window(config: Json, index: int, *, slides: bool) -> int | None:
    """The sliding window of one layer. `slides` says whether it has one, unless the config lists `layer_types`."""
    slides = layer_type(config, index, (FULL, SLIDING), SLIDING if slides else FULL) == SLIDING
    return count(config, "sliding_window") if slides and config.get("sliding_window") is not None else None


def layer_type(config: Json, index: int, known: Sequence[str], usual: str) -> str:
    """One layer's entry in `layer_types`, or `usual` if the config has no such list."""
    kind = usual if config.get("layer_types") is None else str(per_layer(config, "layer_types", index))
    if kind not in known:
        raise unsupported(f"the layer type {kind!r}", f"only {' and '.join(known)} layers")
    return kind


def per_layer(config: Json, name: str, index: int) -> object:
    """One layer's entry in a list that has an entry for each layer."""
    if not isinstance(entries := config.get(name), list) or index >= len(entries):
        raise malformed(name, entries, "a list with an entry for each layer")
    return entries[index]
