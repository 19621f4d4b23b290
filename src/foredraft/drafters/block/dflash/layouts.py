"""Each trainer names and nests a block drafter's settings in its own way. This brings them all into one flat form.

DFlash and SpecForge keep them under `dflash_config`, and DeepSpec and Muse Glimmer's drafter at the top level.
speculators also has them at the top level, with the sizes of the layers under `transformer_layer_config`.
"""

from foredraft.checkpoints.fields import Json, count, flag, section
from foredraft.checkpoints.files import MUSE_DRAFTER
from foredraft.errors import ForedraftError

ARCHITECTURE = "DFlashDraftModel"
"""The class of a plain DFlash drafter, which is the one that training writes."""
GGUF_ARCHITECTURE = "dflash"
MUSE_MASK_TOKEN = 201_818

_DSPARK = ("Qwen3DSparkModel", "DSparkDraftModel")
_ARCHITECTURES = (ARCHITECTURE, "DFlash2DraftModel", *_DSPARK)
_SPECULATORS_CLASSES = {"dflash": ARCHITECTURE, "dflash2": "DFlash2DraftModel", "dspark": "DSparkDraftModel"}
# What transformers assumes. The config has no vocab_size, since the drafter uses its target's embedding and head.
_MUSE_DEFAULTS = {"vocab_size": 202_048, "rope_theta": 500_000.0, "rms_norm_eps": 1e-5}


def flat_settings(config: Json) -> Json:
    """The settings in a config.json of any known layout."""
    if config.get("speculators_model_type") is not None:
        config = _from_speculators(config)
    elif config.get("model_type") == MUSE_DRAFTER:
        config = _from_muse(config)
    settings = {**config, **section(config, "eagle_config"), **section(config, "dflash_config")}
    classes = settings.get("architectures") or [ARCHITECTURE]
    if classes not in ([name] for name in _ARCHITECTURES):
        raise unsupported_variant("architectures", classes)
    if settings.get("target_hidden_size") not in (None, settings.get("hidden_size")):
        raise unsupported_variant("target_hidden_size", settings["target_hidden_size"])
    if settings.get("sample_from_anchor") is None:
        is_dspark = classes[0] in _DSPARK or settings.get("projector_type") == "dspark"
        settings["sample_from_anchor"] = is_dspark and not flag(settings, "dspark_bonus_anchor")
    return settings | {"architectures": classes}


def _from_muse(config: Json) -> Json:
    """A row sees `sliding_window` positions on either side of its own."""
    own = {"architectures": [ARCHITECTURE], "is_causal": False, "sliding_window": count(config, "sliding_window") + 1}
    return {**_MUSE_DEFAULTS, **config, **own}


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
