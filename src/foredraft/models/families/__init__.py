"""The table of model families. A new family is a file in this folder and a line in `FAMILIES`."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, section, unsupported
from foredraft.checkpoints.keys import ARITHMETIC, Keys
from foredraft.checkpoints.quantized.config import MXFP4, QUANTIZATION_FIELDS, read_quantization
from foredraft.errors import ForedraftError
from foredraft.models.config_keys import CONFIG_KEYS
from foredraft.models.families import (
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    granitemoe,
    lfm2,
    llama,
    ministral3,
    mistral,
    muse_glimmer,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from foredraft.models.family import Family
from foredraft.models.generation import with_generation
from foredraft.models.spec import ModelSpec

FAMILIES: dict[str, Family] = {
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified_text": gemma4.UNIFIED_FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "lfm2": lfm2.FAMILY,
    "llama": llama.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral": mistral.FAMILY,
    "muse_glimmer_text": muse_glimmer.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5_moe_text": qwen3_5.MOE_FAMILY,
    "smollm3": smollm3.FAMILY,
}
"""The keys are the values of `model_type` in config.json, or in the `text_config` of a multimodal model."""

_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}
_OUTER_FIELDS = ("dtype", "torch_dtype", "tie_word_embeddings", "auto_map", *QUANTIZATION_FIELDS)


def parse_config(config: Json, generation: Json) -> ModelSpec:
    """Combine config.json and generation_config.json, refusing whatever the decoder would run wrongly."""
    spec = describe(config)
    for fields in (config, _text_config(config)):
        config_keys(FAMILIES[spec.architecture]).check(fields, suspect=ARITHMETIC)
    return with_generation(spec, config, generation)


def describe(config: Json) -> ModelSpec:
    """The model that these fields of config.json describe. The caller answers for any keys that are not read."""
    text = _text_config(config)
    family = _find_family(text)
    _refuse_variants(text, family)
    spec, quantization = family.read(with_defaults(family, text)), read_quantization(text)
    if quantization and quantization.method == MXFP4 and family is not gpt_oss.FAMILY:
        raise unsupported(f"quant_method {MXFP4!r} outside gpt-oss", "MXFP4 from compressed-tensors or in GGUF")
    return replace(spec, quantization=quantization)


def config_keys(family: Family) -> Keys:
    return CONFIG_KEYS | Keys(used=family.defaults) | family.keys


def parse_drafter_config(config: Json) -> ModelSpec:
    """The layers of a trained drafter, whose safetensors must hold floats."""
    if (spec := describe(config)).quantization:
        raise ForedraftError(
            f"There is no support for a trained drafter in {spec.quantization.method}; use the original one, which is "
            "quantised to int8 as it loads."
        )
    return spec


def with_defaults(family: Family, config: Json) -> Json:
    return {**_COMMON_DEFAULTS, **family.defaults, **config}


def unknown_architecture(found: str) -> ForedraftError:
    titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
    return ForedraftError(f"There is no support for {found}; use a model of one of these families: {titles}.")


def _text_config(config: Json) -> Json:
    """The config of the language model inside a multimodal one, which is run without its other parts."""
    for name, family in FAMILIES.items():
        wrapper = family.multimodal.get(str(config.get("model_type")))
        if wrapper and (config.get("architectures") or [wrapper]) == [wrapper]:
            outer = {field: config[field] for field in _OUTER_FIELDS if config.get(field)}
            text = section(config, "text_config") or config  # The first Qwen2.5-VL configs are flat.
            is_own = text.get("model_type") in (None, config["model_type"], f"{config['model_type']}_text")
            return {**text, **outer, "model_type": name if is_own else text["model_type"], "architectures": None}
    return config


def _find_family(config: Json) -> Family:
    family = FAMILIES.get(str(config.get("model_type")))
    classes = config.get("architectures")
    if family is None or (classes and classes != [family.class_name]):
        found = f"model_type {config.get('model_type')!r}" + (f", architectures {classes!r}" if classes else "")
        raise unknown_architecture(f"this architecture ({found})")
    return family


def _refuse_variants(config: Json, family: Family) -> None:
    """Some models borrow a supported architecture's name for layers that compute something else."""
    own_code = section(config, "auto_map").get("AutoModelForCausalLM")
    if own_code is not None and str(own_code).rpartition("--")[2] != family.own_code:
        raise unsupported("a model with its own code (auto_map)", "the standard layers")
    if config.get("is_causal") is False:
        raise unsupported("bidirectional attention (is_causal)", "causal attention")
