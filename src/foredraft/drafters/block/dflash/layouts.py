"""Each trainer names and nests a block drafter's settings in its own way. This brings them all into one flat form.

DFlash and SpecForge keep them under `dflash_config`, and DeepSpec at the top level. speculators also has them at the
top level, with the sizes of the layers under `transformer_layer_config`.
"""

from foredraft.checkpoints.fields import Json, flag, section
from foredraft.errors import ForedraftError

ARCHITECTURE = "DFlashDraftModel"
"""The class of a plain DFlash drafter, which is the one that training writes."""
GGUF_ARCHITECTURE = "dflash"

_DSPARK = ("Qwen3DSparkModel", "DSparkDraftModel")
_ARCHITECTURES = (ARCHITECTURE, "DFlash2DraftModel", *_DSPARK)
_SPECULATORS_CLASSES = {"dflash": ARCHITECTURE, "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
# Settings of variants that are not run, each with the values that switch its variant off.
_PLAIN_VALUES: dict[str, tuple[object, ...]] = {
    "use_swa": (False,),
    "swa_window_size": (),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "is_neox_style": (True,),
    "rope_is_neox_style": (True,),
    "use_aux_hidden_state": (True,),
    "shift_label": (False,),
    "logit_scale": (1,),
    "projector_type": ("dspark",),
    "markov_head_type": ("vanilla",),
    "eagle_aux_hidden_state_layer_ids": (),
}


def flat_settings(config: Json) -> Json:
    """The settings in a config.json of any known layout. Ignoring a variant would ruin the drafts, so it is refused."""
    if config.get("speculators_model_type") is not None:
        config = _from_speculators(config)
    settings = {**config, **section(config, "eagle_config"), **section(config, "dflash_config")}
    classes = settings.get("architectures") or [ARCHITECTURE]
    if classes not in ([name] for name in _ARCHITECTURES):
        raise unsupported_variant("architectures", classes)
    for name, plain in _PLAIN_VALUES.items():
        if settings.get(name) not in (None, *plain):
            raise unsupported_variant(name, settings[name])
    if settings.get("target_hidden_size") not in (None, settings.get("hidden_size")):
        raise unsupported_variant("target_hidden_size", settings["target_hidden_size"])
    if settings.get("sample_from_anchor") is None:
        is_dspark = classes[0] in _DSPARK or settings.get("projector_type") == "dspark"
        settings["sample_from_anchor"] = is_dspark and not flag(settings, "dspark_bonus_anchor")
    return settings | {"architectures": classes}


def _from_speculators(config: Json) -> Json:
    """speculators always writes `sample_from_anchor` now. Checkpoints that lack it are older, and are not shifted."""
    if (name := _SPECULATORS_CLASSES.get(str(config["speculators_model_type"]))) is None:
        raise unsupported_variant("speculators_model_type", config["speculators_model_type"])
    return {
        **config,
        **section(config, "transformer_layer_config"),
        "architectures": [name],
        "sample_from_anchor": flag(config, "sample_from_anchor"),
    }


def unsupported_variant(name: str, value: object) -> ForedraftError:
    return ForedraftError(
        f"There is no support for the block drafter variant with {name} = {value!r}; use a standard DFlash, DFlash2 "
        "or DSpark drafter, or make one with `foredraft train`."
    )
