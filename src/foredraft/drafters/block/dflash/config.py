"""The description of a block drafter: DFlash (arXiv 2602.06036), DSpark (arXiv 2607.05147) or DFlash2.

These settings of a checkpoint differ from an ordinary decoder's:

- `target_layer_ids` lists the target's layers whose outputs are read. `aux_hidden_state_layer_ids`, which GGUF calls
  `target_layers`, lists the layers whose inputs are read, so each of its ids is 1 higher.
- With `sample_from_anchor`, each row predicts the next token, so `block_size` rows give as many draft tokens. If it is
  absent, it is true for DeepSpec's and SpecForge's DSpark classes, and for a GGUF file with a Markov head.
- In a layer that `layer_types` marks as sliding, a row sees the last `sliding_window` positions, counting its own.
  speculators trains with the window counted back from the anchor, which differs by up to a block at the far end.
- `is_causal`, `causal` and `causal_head` keep a row from seeing the later rows of its block. Without them, only sliding
  layers are causal, unless `sliding_window_non_causal` is set.
- `draft_vocab_size` marks a reduced vocabulary, which comes with the tensors `d2t` and `lm_head`. A checkpoint may also
  have its own `embed_tokens`.
- `input_embedding_scale` multiplies the embeddings. `output_multiplier` and then `final_logit_softcapping` apply to the
  logits, before any previous-token head corrects them.
"""

from dataclasses import dataclass, replace

from foredraft.checkpoints.fields import Json, count, flag, malformed, positive
from foredraft.checkpoints.keys import Keys
from foredraft.drafters.block.dflash.layouts import flat_settings, unsupported_variant
from foredraft.drafters.loading.identity import Identity, recorded_target
from foredraft.drafters.loading.keys import check_settings
from foredraft.models.families import parse_drafter_config
from foredraft.models.names import TensorNames
from foredraft.models.spec import ModelSpec

NAMES = TensorNames(embedding="embed_tokens", layers="layers", final_norm="norm")

_MAX_CANDIDATES = 1024
_KEYS = Keys(
    used=(
        *("block_size", "mask_token_id", "sample_from_anchor", "dspark_bonus_anchor", "draft_vocab_size"),
        *("target_layer_ids", "aux_hidden_state_layer_ids", "num_target_layers", "target_hidden_size"),
        *("causal", "causal_head", "sliding_window_non_causal", "transformer_layer_config"),
        *("input_embedding_scale", "output_multiplier", "final_logit_softcapping", "markov_rank", "calibration_size"),
        *("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    ),
    fixed={
        "attention_mode": ["gqa", "mha"],
        "attention_value_scale": [1],
        "is_neox_style": [True],
        "rope_is_neox_style": [True],
        "projector_type": ["dspark"],
        "markov_head_type": ["vanilla"],
    },
    # The tensors show the first three, and the last records how D²SD's second drafter was trained.
    inert=("*confidence_head*", "has_embed_tokens", "has_lm_head", "prefix_weight_base"),
)


@dataclass(frozen=True, kw_only=True)
class ConvolutionSpec:
    taps: int
    """How many rows a kernel covers: the row itself and those before it."""
    groups: int
    """The channels are divided into this many groups, and a row gives each group's kernel an offset."""


@dataclass(frozen=True, kw_only=True)
class SelectorSpec:
    rank: int
    top_k: int
    """How many of a position's best tokens are scored again."""


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    decoder: ModelSpec
    """The drafter's own layers, which are Qwen3's whatever the target's are."""
    causal: tuple[bool, ...]
    """For each layer, whether a row of a block is kept from seeing the rows after it."""
    block_size: int
    """The positions that a block covers: the anchor, which is the newest committed token, and the draft tokens."""
    shifted: bool
    """Whether each row predicts the token after its own, from the anchor on. Otherwise a mask predicts its own."""
    mask_token: int
    aux_hidden_layers: tuple[int, ...]
    """The target's layers whose output hidden states it reads."""
    target_layers: int | None
    """The number of layers in the target, if the checkpoint says."""
    draft_vocab_size: int | None
    """The size of a head of its own that has fewer tokens than the target's."""
    output_multiplier: float
    logit_softcap: float | None
    """With a cap c, the logits are c * tanh(output_multiplier * head(x) / c)."""
    markov_rank: int
    """The rank of DSpark's Markov head, or 0 if there is none."""
    convolution: ConvolutionSpec | None
    selector: SelectorSpec | None
    """This and `convolution` are what DFlash2 adds."""
    calibration_size: int
    """The width of foredraft's own previous-token head, or 0 if there is none."""
    target: Identity | None
    """The model that it was trained for. Only checkpoints that foredraft wrote record this."""

    @property
    def hidden_size(self) -> int:
        return self.decoder.hidden_size

    @property
    def variant(self) -> str | None:
        """A feature that the original DFlash lacks, if this drafter has any."""
        features = {
            "a Markov head": self.markov_rank,
            "a candidate selector": self.selector,
            "convolutions": self.convolution,
            "shifted slots": self.shifted,
            "attention biases": self.decoder.attentions[0].qkv_bias,
            "a sliding window": self.decoder.sliding_window,
            "causal blocks": any(self.causal),
            "scaled embeddings": self.decoder.embedding_scale != 1,
            "scaled logits": self.output_multiplier != 1 or self.logit_softcap,
        }
        return next((name for name, present in features.items() if present), None)


def parse_block_config(config: Json) -> BlockConfig:
    """Read a config.json in any layout that `flat_settings` knows."""
    target, settings = recorded_target(config), flat_settings(config)
    decoder, shifted = _read_decoder(settings), flag(settings, "sample_from_anchor")
    rows = count(settings, "block_size", low=2 - shifted)
    if (window := decoder.sliding_window) and window < rows:
        raise malformed("sliding_window", window, f"at least block_size ({rows})")
    if (mask_token := count(settings, "mask_token_id", low=0)) >= decoder.vocab_size:
        raise malformed("mask_token_id", mask_token, f"below vocab_size ({decoder.vocab_size})")
    target_layers = count(settings, "num_target_layers", default=0, low=0) or None
    draft_vocab_size = count(settings, "draft_vocab_size", default=decoder.vocab_size)
    markov_rank, selector = count(settings, "markov_rank", default=0, low=0), _read_selector(settings)
    if markov_rank and selector:
        raise unsupported_variant("both a markov_rank and selector_rank", selector.rank)
    if (calibration_size := count(settings, "calibration_size", default=0, low=0)) and (markov_rank or selector):
        raise unsupported_variant("another previous-token head and calibration_size", calibration_size)
    multiplier = _factor(settings, "output_multiplier")
    softcap = _factor(settings, "final_logit_softcapping") if settings.get("final_logit_softcapping") else None
    if calibration_size and (multiplier != 1 or softcap):
        raise unsupported_variant("scaled logits and calibration_size", calibration_size)
    return BlockConfig(
        decoder=decoder,
        causal=tuple(_is_causal(settings, slides=bool(layer.attention.window)) for layer in decoder.layers),
        block_size=rows + shifted,
        shifted=shifted,
        mask_token=mask_token,
        aux_hidden_layers=_read_aux_hidden_layers(settings, target_layers, len(decoder.layers)),
        target_layers=target_layers,
        draft_vocab_size=None if draft_vocab_size == decoder.vocab_size else draft_vocab_size,
        output_multiplier=multiplier,
        logit_softcap=softcap,
        markov_rank=markov_rank,
        convolution=_read_convolution(settings, decoder.hidden_size),
        selector=selector,
        calibration_size=calibration_size,
        target=target,
    )


def default_aux_hidden_layers(target_layers: int, wanted: int) -> list[int]:
    """The target layers that the paper chooses, for a config that lists none."""
    if wanted == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (wanted - 1)) for index in range(wanted)]


def _read_decoder(settings: Json) -> ModelSpec:
    as_qwen3: dict[str, object] = {"model_type": "qwen3", "architectures": None, "auto_map": None, "is_causal": None}
    kinds = settings.get("layer_types") or []
    for kind in kinds if isinstance(kinds, list) else [kinds]:
        if kind == "sliding_attention":
            as_qwen3 |= {"use_sliding_window": True, "sliding_window": count(settings, "sliding_window")}
        elif kind != "full_attention":
            raise unsupported_variant("layer_types", kind)
    decoder = parse_drafter_config({**settings, **as_qwen3})
    check_settings(settings, decoder, _KEYS)
    return replace(decoder, names=NAMES, embedding_scale=_factor(settings, "input_embedding_scale"))


def _is_causal(settings: Json, *, slides: bool) -> bool:
    """Unless a setting decides for all layers, those with a sliding window are causal and the others are not."""
    for name in ("is_causal", "causal"):
        if settings.get(name) is not None:
            return flag(settings, name)
    return flag(settings, "causal_head") or (slides and not flag(settings, "sliding_window_non_causal"))


def _read_aux_hidden_layers(settings: Json, target_layers: int | None, draft_layers: int) -> tuple[int, ...]:
    """Id j in `target_layer_ids` is the output of layer j. In `aux_hidden_state_layer_ids` it is that layer's input."""
    choices = set()
    for name, first in (("target_layer_ids", 0), ("aux_hidden_state_layer_ids", 1)):
        if not (ids := settings.get(name)):
            continue
        if not isinstance(ids, list) or not all(type(each) is int and each >= first for each in ids):
            raise malformed(name, ids, f"a list of layers from {first} on")
        if target_layers and max(ids) - first >= target_layers:
            raise malformed(name, ids, f"a list of layers within num_target_layers ({target_layers})")
        choices.add(tuple(each - first for each in ids))
    if len(choices) > 1:
        raise malformed("aux_hidden_state_layer_ids", ids, "target_layer_ids with 1 added to each")
    if choices:
        return choices.pop()
    layers = default_aux_hidden_layers(count(settings, "num_target_layers"), draft_layers)
    return _read_aux_hidden_layers({"target_layer_ids": layers}, target_layers, draft_layers)


def _read_convolution(settings: Json, hidden_size: int) -> ConvolutionSpec | None:
    if not (taps := count(settings, "conv_kernel_size", default=0, low=0)):
        return None
    if hidden_size % (group_size := count(settings, "conv_group_size")):
        raise malformed("conv_group_size", group_size, f"a divisor of hidden_size ({hidden_size})")
    return ConvolutionSpec(taps=taps, groups=hidden_size // group_size)


def _read_selector(settings: Json) -> SelectorSpec | None:
    if not (rank := count(settings, "selector_rank", default=0, low=0)):
        return None
    if (top_k := count(settings, "selector_top_k")) > _MAX_CANDIDATES:
        raise malformed("selector_top_k", top_k, f"at most {_MAX_CANDIDATES}")
    return SelectorSpec(rank=rank, top_k=top_k)


def _factor(settings: Json, name: str) -> float:
    return 1.0 if settings.get(name) is None else positive(settings, name)
