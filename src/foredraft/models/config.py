"""A decoder's shape and generation defaults, read from its JSON files as transformers reads them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams, check_int

Json = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that differs between the supported decoders."""

    architecture: str
    """`model_type` in config.json: llama, mistral, qwen2 or qwen3."""
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    """Radians per position for each of the head_dim / 2 pairs, scaling included. Each is exactly a float32."""
    max_positions: int
    sliding_window: int | None
    """How far back some layers see, if that is limited. Up to this length they are ordinary layers."""
    tied_head: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    qk_norm: bool
    dtype_bytes: int
    """The size of one weight according to config.json, for estimates before the download."""
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, float]
    """Keyed by the field names of `SamplingParams`."""

    @property
    def parameter_count(self) -> int:
        """A tied head is counted once."""
        hidden, queries = self.hidden_size, self.heads * self.head_dim
        qkv = queries + 2 * self.kv_heads * self.head_dim
        attention = hidden * (qkv + queries) + self.qkv_bias * qkv + self.out_bias * hidden
        mlp = 3 * hidden * self.intermediate_size + self.mlp_bias * (2 * self.intermediate_size + hidden)
        norms = 2 * hidden + self.qk_norm * 2 * self.head_dim
        embeddings = (1 if self.tied_head else 2) * self.vocab_size * hidden
        return embeddings + self.layers * (attention + mlp + norms) + hidden

    def context_limit(self, requested: int | None) -> int:
        """The context length to run with: `requested`, or else the longest that the model allows."""
        limit = min(self.max_positions, self.sliding_window or self.max_positions)
        if requested is None:
            return limit
        if check_int("max_context", requested, 1) > limit:
            bound = "sliding window" if limit < self.max_positions else "context length"
            raise ForedraftError(f"max_context {requested} is beyond the model's {bound}; use at most {limit}.")
        return requested


@dataclass(frozen=True)
class _Family:
    class_name: str
    defaults: Json
    """What transformers assumes for fields that config.json leaves out."""
    fixed: Json
    """Fields that the family's layers do not read, with the values that describe those layers."""


_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_QWEN_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_FAMILIES = {
    "llama": _Family("LlamaForCausalLM", {"max_position_embeddings": 2048}, {"use_sliding_window": False}),
    "mistral": _Family(
        "MistralForCausalLM",
        {"max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096},
        {"attention_bias": False, "mlp_bias": False, "use_sliding_window": True, "max_window_layers": 0},
    ),
    "qwen2": _Family("Qwen2ForCausalLM", _QWEN_DEFAULTS, {"attention_bias": False, "mlp_bias": False}),
    "qwen3": _Family("Qwen3ForCausalLM", _QWEN_DEFAULTS | {"head_dim": 128}, {"mlp_bias": False}),
}
_DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def parse_config(config: Json, generation: Json) -> ModelConfig:
    """Combine config.json and generation_config.json, refusing whatever the decoder would run wrongly."""
    family = _family(config)
    config = {**_COMMON_DEFAULTS, **family.defaults, **config, **family.fixed}
    _refuse_variants(config)
    vocab_size, hidden_size = count(config, "vocab_size"), count(config, "hidden_size")
    heads = count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", default=heads)
    head_dim = count(config, "head_dim", default=hidden_size // heads)
    if heads % kv_heads:
        raise malformed("num_key_value_heads", kv_heads, f"a divisor of num_attention_heads ({heads})")
    if head_dim % 2:
        raise malformed("head_dim", head_dim, "an even number")
    return ModelConfig(
        architecture=config["model_type"],
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=count(config, "intermediate_size"),
        layers=count(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=positive(config, "rms_norm_eps"),
        rope_frequencies=_rope_frequencies(config, head_dim),
        max_positions=count(config, "max_position_embeddings"),
        sliding_window=_sliding_window(config),
        tied_head=_flag(config, "tie_word_embeddings"),
        qkv_bias=_flag(config, "attention_bias") or config["model_type"] == "qwen2",
        out_bias=_flag(config, "attention_bias"),
        mlp_bias=_flag(config, "mlp_bias"),
        qk_norm=config["model_type"] == "qwen3",
        dtype_bytes=_dtype_bytes(config),
        eos_token_ids=frozenset(i for i in _eos_token_ids(config) + _eos_token_ids(generation) if 0 <= i < vocab_size),
        sampling_defaults=_sampling_defaults(generation),
    )


def _family(config: Json) -> _Family:
    family = _FAMILIES.get(str(config.get("model_type")))
    classes = config.get("architectures")
    if family is None or (classes and classes != [family.class_name]):
        found = f"model_type {config.get('model_type')!r}" + (f", architectures {classes!r}" if classes else "")
        supported = ", ".join(known.class_name for known in _FAMILIES.values())
        raise ForedraftError(f"There is no support for this architecture ({found}); use one of {supported}.")
    return family


def _refuse_variants(config: Json) -> None:
    """Some models borrow a supported architecture's name for layers that compute something else."""
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise ForedraftError(
            f"Pre-quantised weights ({method or 'quantization_config'!r}) are not supported; "
            "use the original model, with quantize='int8' to save memory."
        )
    if "AutoModelForCausalLM" in section(config, "auto_map"):
        raise unsupported("a model with its own code (auto_map)", "the standard layers")
    if config["hidden_act"] not in ("silu", "swish"):
        raise unsupported(f"the activation {config['hidden_act']!r}", "SiLU")
    if config.get("is_causal") is False:
        raise unsupported("bidirectional attention (is_causal)", "causal attention")


def _rope_frequencies(config: Json, head_dim: int) -> tuple[float, ...]:
    """Computed in float32, in transformers' order of operations, so that both rotate by the same angles."""
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **(section(config, "rope_scaling") or section(config, "rope_parameters")),
    }
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "llama3"):
        raise unsupported(f"the RoPE type {kind!r}", "default or llama3 RoPE")
    if any(isinstance(value, dict) for value in rope.values()):
        raise unsupported("RoPE that differs by layer type", "one set of rope_parameters")
    if rope["partial_rotary_factor"] not in (None, 1):
        raise unsupported(f"partial_rotary_factor {rope['partial_rotary_factor']!r}", "RoPE over the whole head")
    exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
    frequencies = 1.0 / positive(rope, "rope_theta") ** exponents
    return tuple((_scale_llama3(frequencies, rope) if kind == "llama3" else frequencies).tolist())


def _scale_llama3(frequencies: torch.Tensor, rope: Json) -> torch.Tensor:
    """Slow the pairs that turn few times in the original context, keep those that turn often, and blend between."""
    low, high = positive(rope, "low_freq_factor"), positive(rope, "high_freq_factor")
    if high < low:
        raise malformed("high_freq_factor", high, f"at least low_freq_factor ({low})")
    turns = positive(rope, "original_max_position_embeddings") / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / positive(rope, "factor") + kept * frequencies


def _sliding_window(config: Json) -> int | None:
    if not _flag(config, "use_sliding_window") or config["sliding_window"] is None:
        return None
    if isinstance(layer_types := config.get("layer_types"), list):
        slides = "sliding_attention" in layer_types
    else:
        slides = count(config, "max_window_layers", low=0) < count(config, "num_hidden_layers")
    return count(config, "sliding_window") if slides else None


def _dtype_bytes(config: Json) -> int:
    dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
    if dtype not in _DTYPE_BYTES:
        raise unsupported(f"the dtype {dtype!r}", "bfloat16, float16 or float32 weights")
    return _DTYPE_BYTES[dtype]


def _eos_token_ids(fields: Json) -> list[int]:
    value = fields.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token_id) is not int for token_id in ids):
        raise malformed("eos_token_id", value, "a token id or a list of them")
    return ids


def _sampling_defaults(generation: Json) -> dict[str, float]:
    """Only an explicit `do_sample: false` means greedy. Without the field a model samples, as it does in vLLM."""
    defaults = {name: generation[name] for name in _SAMPLING_FIELDS if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except ForedraftError as error:
        raise ForedraftError(f"In generation_config.json, {error}") from error
    return defaults


def count(fields: Json, name: str, *, default: int | None = None, low: int = 1) -> int:
    value = default if fields.get(name) is None else fields[name]
    if type(value) is not int or value < low:
        raise malformed(name, value, f"a whole number of at least {low}")
    return value


def positive(fields: Json, name: str) -> float:
    value = fields.get(name)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise malformed(name, value, "a positive number")
    return float(value)


def _flag(fields: Json, name: str) -> bool:
    if fields.get(name) not in (True, False, None):
        raise malformed(name, fields[name], "true or false")
    return bool(fields.get(name))


def section(fields: Json, name: str) -> Json:
    value = fields.get(name) or {}
    if not isinstance(value, dict):
        raise malformed(name, value, "a JSON object")
    return value


def malformed(name: str, value: object, expected: str) -> ForedraftError:
    found = "missing" if value is None else repr(value)
    return ForedraftError(f"{name} in the model's config is {found}; it must be {expected}.")


def unsupported(feature: str, supported: str) -> ForedraftError:
    return ForedraftError(f"There is no support for {feature}; use a model with {supported}.")
