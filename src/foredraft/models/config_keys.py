"""The keys of config.json that all families share. A family adds its `defaults` and its own `keys`."""

from foredraft.checkpoints.keys import Keys
from foredraft.checkpoints.quantized.config import QUANTIZATION_FIELDS
from foredraft.models.config import FULL

_USED = (
    *("model_type", "architectures", "auto_map", "dtype", "torch_dtype", *QUANTIZATION_FIELDS, "tie_word_embeddings"),
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"),
    *("max_position_embeddings", "original_max_position_embeddings", "eos_token_id", "suppress_tokens", "is_causal"),
)
_TRAINING = (
    *(
        "*dropout*",
        "*pdrop",
        "*layerdrop",
        "*loss*",
        "*grad*",
        "*jitter*",
        "*init*",
        "*checkpoint*",
        "*freeze*",
        "*frozen*",
    ),
    *("*lora*", "*train*", "*tune*", "*_lr", "*parallel_size", "*_plan", "unsloth*", "medusa*"),
)
_KERNELS_AND_OUTPUTS = (
    "*implementation*",
    "*flash*",
    "*fuse*",
    "*_dtype",
    "output_*s",
    "mlx*",
    "*logits_to_keep",
    "_*",
)
_OTHER_SENSES = ("*vision*", "*image*", "*video*", "*audio*", "*projector*", "mm_*", "*_token_id", "*_token_index")
# Converters leave the sizes of other layouts behind. A wrong size would not fit the tensors.
_COPIES = ("n_head*", "n_layer*", "num_heads", "num_layers", "n_positions", "kv_channels", "layer_norm_eps*")
# transformers reads these only for families that have windows, or under `use_sliding_window`.
_IDLE_WINDOWS = ("sliding_window", "max_window_layers")

CONFIG_KEYS = Keys(
    used=_USED,
    fixed={
        "layer_types": [FULL],
        "use_sliding_window": [False],
        "position_embedding_type": ["rope", "rotary"],
        "use_rope": [True],
    },
    inert=(*_TRAINING, *_KERNELS_AND_OUTPUTS, *_OTHER_SENSES, *_COPIES, *_IDLE_WINDOWS),
)
"""Of the other keys, those that match `ARITHMETIC` are refused. The rest are notes, which transformers ignores too."""

WINDOW_KEYS = Keys(used=("layer_types", "use_sliding_window"))
"""For a family that reads its windows with `read_window`."""
