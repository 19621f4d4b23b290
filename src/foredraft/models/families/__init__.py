"""The table of model families. A new family is a file in this folder and a line in `FAMILIES`."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, section, unsupported
from foredraft.errors import ForedraftError
from foredraft.models.config import read_eos_token_ids, read_sampling_defaults
from foredraft.models.families import granite, llama, mistral, qwen2, qwen3, smollm3
from foredraft.models.family import Family
from foredraft.models.spec import ModelSpec

FAMILIES: dict[str, Family] = {
    "granite": granite.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "smollm3": smollm3.FAMILY,
}
"""The keys are the values of `model_type` in config.json."""

_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0}


def parse_config(config: Json, generation: Json) -> ModelSpec:
    """Combine config.json and generation_config.json, refusing whatever the decoder would run wrongly."""
    family = _find_family(config)
    _refuse_variants(config)
    spec = family.read({**_COMMON_DEFAULTS, **family.defaults, **config})
    return replace(
        spec,
        eos_token_ids=spec.eos_token_ids | read_eos_token_ids(generation, spec.vocab_size),
        sampling_defaults=read_sampling_defaults(generation),
    )


def _find_family(config: Json) -> Family:
    family = FAMILIES.get(str(config.get("model_type")))
    classes = config.get("architectures")
    if family is None or (classes and classes != [family.class_name]):
        found = f"model_type {config.get('model_type')!r}" + (f", architectures {classes!r}" if classes else "")
        supported = ", ".join(known.class_name for known in FAMILIES.values())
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
    if config.get("is_causal") is False:
        raise unsupported("bidirectional attention (is_causal)", "causal attention")
