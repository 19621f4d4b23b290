"""config.json of a block-diffusion drafter, in the layout that DFlash (arXiv 2602.06036) publishes."""

from dataclasses import dataclass, replace

from foredraft.checkpoints.fields import Json, count, malformed, section
from foredraft.drafters.identity import Identity, recorded_target
from foredraft.errors import ForedraftError
from foredraft.models.families import parse_config
from foredraft.models.spec import ModelSpec, TensorNames

ARCHITECTURE = "DFlashDraftModel"

_NAMES = TensorNames(embedding="embed_tokens", layers="layers", final_norm="norm")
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
    decoder: ModelSpec
    """The drafter's own layers, which are Qwen3's whatever the target's are."""
    block_size: int
    """The rows of a block: the anchor, which is the newest committed token, and the draft tokens after it."""
    mask_token: int
    aux_hidden_layers: tuple[int, ...]
    """The target's layers whose hidden states it reads."""
    target_layers: int
    draft_vocab_size: int | None
    """The size of a head of its own that has fewer tokens than the target's."""
    target: Identity | None
    """The model that it was trained for. Only checkpoints that foredraft wrote record this."""

    @property
    def hidden_size(self) -> int:
        return self.decoder.hidden_size


def parse_block_config(config: Json) -> BlockConfig:
    target = recorded_target(config)
    settings = {**config, **section(config, "eagle_config"), **section(config, "dflash_config")}
    _refuse_variants(settings)
    as_qwen3 = {"model_type": "qwen3", "architectures": None, "auto_map": None, "is_causal": None}
    decoder = replace(parse_config({**config, **as_qwen3}, {}), names=_NAMES)
    if decoder.sliding_window:
        raise _variant("use_sliding_window", True)
    target_layers = count(settings, "num_target_layers")
    if (mask_token := count(settings, "mask_token_id", low=0)) >= decoder.vocab_size:
        raise malformed("mask_token_id", mask_token, f"below vocab_size ({decoder.vocab_size})")
    aux_hidden_layers = settings.get("target_layer_ids") or default_aux_hidden_layers(
        target_layers, len(decoder.layers)
    )
    if not isinstance(aux_hidden_layers, list) or not all(
        type(layer) is int and 0 <= layer < target_layers for layer in aux_hidden_layers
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


def default_aux_hidden_layers(target_layers: int, wanted: int) -> list[int]:
    """The target layers that the paper chooses, for a config that lists none."""
    if wanted == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (wanted - 1)) for index in range(wanted)]


def _refuse_variants(settings: Json) -> None:
    """Ignoring one of these settings would raise no error, and would only ruin the drafts."""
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
