"""config.json of a block-diffusion drafter, in the layout that DFlash (arXiv 2602.06036) publishes."""

from dataclasses import dataclass

from foredraft.drafters.identity import Identity, recorded_target
from foredraft.errors import ForedraftError
from foredraft.models.config import Json, ModelConfig, count, malformed, parse_config, section

ARCHITECTURE = "DFlashDraftModel"

# Settings of other engines' variants, each with the values that describe the plain drafter.
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "is_causal": (False,),
    "causal": (False,),
    "use_swa": (False,),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "attention_bias": (False,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "sample_from_anchor": (False,),
    "shift_label": (False,),
    "logit_scale": (1,),
    "projector_type": (),
    "aux_hidden_state_layer_ids": (),
    "eagle_aux_hidden_state_layer_ids": (),
    "speculators_model_type": (),
}


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    decoder: ModelConfig
    """The drafter's own layers, which are Qwen3's whatever the target's are."""
    block_size: int
    """The anchor, and the drafts after it."""
    mask_token: int
    aux_hidden_layers: tuple[int, ...]
    target_layers: int
    draft_vocab_size: int | None
    """The size of a head of its own that has fewer tokens than the target's."""
    target: Identity | None
    """Only foredraft's checkpoints say."""

    @property
    def hidden_size(self) -> int:
        return self.decoder.hidden_size


def parse_block_config(config: Json) -> BlockConfig:
    target = recorded_target(config)
    settings = {**config, **section(config, "eagle_config"), **section(config, "dflash_config")}
    _refuse_variants(settings)
    as_qwen3 = {"model_type": "qwen3", "architectures": None, "auto_map": None, "is_causal": None}
    decoder = parse_config({**config, **as_qwen3}, {})
    if decoder.sliding_window:
        raise _variant("use_sliding_window", True)
    target_layers = count(settings, "num_target_layers")
    if (mask_token := count(settings, "mask_token_id", low=0)) >= decoder.vocab_size:
        raise malformed("mask_token_id", mask_token, f"below vocab_size ({decoder.vocab_size})")
    aux_hidden_layers = settings.get("target_layer_ids") or default_aux_hidden_layers(target_layers, decoder.layers)
    if not isinstance(aux_hidden_layers, list) or not all(
        type(tap) is int and 0 <= tap < target_layers for tap in aux_hidden_layers
    ):
        raise malformed(
            "target_layer_ids", aux_hidden_layers, f"a list of layers below num_target_layers ({target_layers})"
        )
    draft_vocab_size = count(settings, "draft_vocab_size", default=decoder.vocab_size)
    return BlockConfig(
        decoder=decoder,
        block_size=count(settings, "block_size", low=2),
        mask_token=mask_token,
        aux_hidden_layers=tuple(aux_hidden_layers),
        target_layers=target_layers,
        draft_vocab_size=None if draft_vocab_size == decoder.vocab_size else draft_vocab_size,
        target=target,
    )


def default_aux_hidden_layers(target_layers: int, aux_hidden_layers: int) -> list[int]:
    """The paper's, for a config that lists none."""
    if aux_hidden_layers == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (aux_hidden_layers - 1)) for index in range(aux_hidden_layers)]


def _refuse_variants(settings: Json) -> None:
    """A wrong guess at one of these would raise no error, and only ruin the drafts."""
    if settings.get("architectures") not in (None, [ARCHITECTURE]):
        raise _variant("architectures", settings["architectures"])
    for name, plain in _PLAIN_VALUES.items():
        if settings.get(name) not in (None, *plain):
            raise _variant(name, settings[name])
    kinds = settings.get("layer_types") or []
    if odd := [kind for kind in (kinds if isinstance(kinds, list) else [kinds]) if kind != "full_attention"]:
        raise _variant("layer_types", odd[0])
    if settings.get("target_hidden_size") not in (None, settings.get("hidden_size")):
        raise _variant("target_hidden_size", settings["target_hidden_size"])


def _variant(name: str, value: object) -> ForedraftError:
    return ForedraftError(
        f"There is no support for the DFlash variant with {name} = {value!r}; use a plain {ARCHITECTURE}, or make "
        "one with `foredraft train`."
    )
