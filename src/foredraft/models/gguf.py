"""Opens a GGUF file as a model. Its metadata is translated to the fields of config.json, which the family reads."""

from dataclasses import replace

from foredraft.checkpoints.fields import Json, count, under, unsupported
from foredraft.checkpoints.gguf.file import GgufFile
from foredraft.checkpoints.gguf.ollama import from_ollama
from foredraft.checkpoints.gguf.tensors import GgufCheckpoint
from foredraft.checkpoints.gguf.vocabulary import read_vocabulary
from foredraft.checkpoints.keys import ARITHMETIC, Keys
from foredraft.checkpoints.safetensors import lacks
from foredraft.errors import ForedraftError
from foredraft.models.families import FAMILIES, describe, unknown_architecture
from foredraft.models.family import GgufLayout
from foredraft.models.generation import with_generation
from foredraft.models.gguf_config import GGUF_KEYS, config_fields, rope_scaling
from foredraft.models.gguf_names import LONGROPE, NAMES, ROPE_DIVISORS, with_mtp
from foredraft.models.spec import MLP, Attention, GatedDelta, LayerSpec, ModelSpec
from foredraft.models.strays import refuse_strays
from foredraft.models.views import with_views
from foredraft.models.weights import tensor_shapes

_OTHER_KEYS = Keys(inert=("GGUF.*", "general.*", "tokenizer.*", "quantize.*", "training.*", "clip.*"))
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class GgufModel:
    def __init__(self, name: str, file: GgufFile) -> None:
        file = from_ollama(file)
        model_type, layout = _find_family(file.metadata)
        check_header(file, layout)
        self.vocabulary = read_vocabulary(file.metadata)
        if (embedding := file.tensors.get(f"{NAMES.embedding}.weight")) is None or len(embedding.shape) != 2:
            raise ForedraftError(
                f"The file has no matrix {NAMES.embedding}.weight; give one that holds the whole model."
            )
        config = {
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "eos_token_id": self.vocabulary.end_tokens,
            "suppress_tokens": file.metadata.get("tokenizer.ggml.suppress_tokens"),
            "tie_word_embeddings": f"{NAMES.head}.weight" not in file.tensors,
            "dtype": "float32" if embedding.dtype == "F32" else "float16",
        }
        self.spec, self.checkpoint = read_layers(name, file, layout, config)
        refuse_strays(self.spec, with_views(self.checkpoint, self.spec), tensor_shapes(self.spec), "the file")


def own_metadata(file: GgufFile, architecture: str) -> Json:
    """The metadata whose keys begin with the architecture's name, without that prefix."""
    return under(file.metadata, architecture)


def read_layers(name: str, file: GgufFile, layout: GgufLayout, config: Json) -> tuple[ModelSpec, GgufCheckpoint]:
    """Describe the layers of a model or of a drafter, and open their tensors.

    `config` has the fields of config.json that the metadata lacks, such as `model_type` and `vocab_size`.
    """
    metadata = {**layout.defaults, **own_metadata(file, layout.architecture)}
    _refuse_variants(metadata)
    generation = {field: file.metadata.get(f"general.sampling.{key}") for field, key in _SAMPLING.items()}
    own = layout.config_fields(metadata)
    fields = {**config, **config_fields(metadata), **own, **_longrope_fields(name, file, metadata)}
    spec = with_generation(describe(fields), fields, generation)
    if metadata.get("expert_count") and not any(layer.moe for layer in spec.layers):
        raise unknown_architecture(f"a mixture of experts with the layers of {layout.architecture}")
    checkpoint = GgufCheckpoint(name, file, _interleaved_tensors(spec) if layout.interleaved_rope else {})
    window = None if "sliding_window" in own else count(metadata, "attention.sliding_window", default=0, low=0)
    return replace(
        spec,
        layers=tuple(_complete_layer(layer, index, window, checkpoint) for index, layer in enumerate(spec.layers)),
        names=with_mtp(replace(NAMES, **layout.names), len(spec.layers)),  # type: ignore[arg-type]
        norm_offset=0.0,  # llama.cpp's converter has added any offset to the norms' weights already.
    ), checkpoint


def _complete_layer(layer: LayerSpec, index: int, window: int | None, checkpoint: GgufCheckpoint) -> LayerSpec:
    """Add what GGUF says only by the tensors that it has, and a `window` that all layers share."""

    def has(part: str, kind: str) -> bool:
        return f"{NAMES.in_layer(index, part)}.{kind}" in checkpoint

    mixer = layer.mixer
    if isinstance(mixer, Attention):
        rope = mixer.rope
        if rope and not mixer.window and ROPE_DIVISORS in checkpoint:
            divisors = checkpoint.read(ROPE_DIVISORS, [len(rope.frequencies)]).astype(float)
            rope = replace(rope, frequencies=tuple((rope.frequencies / divisors).tolist()))
        mixer = replace(
            mixer,
            rope=rope,
            window=window or mixer.window,
            values_from_keys=mixer.value_norm and not (has(NAMES.value, "weight") or has(NAMES.qkv, "weight")),
            qk_norm_weights=True,
            qkv_bias=has(NAMES.query, "bias") or has(NAMES.qkv, "bias"),
            out_bias=has(NAMES.out, "bias"),
        )
    elif isinstance(mixer, GatedDelta):
        mixer = replace(mixer, from_llama_cpp=True)
    else:
        mixer = replace(mixer, bias=has(NAMES.conv, "bias"))
    ffn = replace(layer.ffn, bias=has(NAMES.up, "bias")) if isinstance(layer.ffn, MLP) else layer.ffn
    return replace(layer, mixer=mixer, ffn=ffn)


def _longrope_fields(name: str, file: GgufFile, metadata: Json) -> Json:
    """LongRoPE's lists of divisors are tensors in a GGUF file."""
    if file.tensors.keys().isdisjoint(LONGROPE.values()):
        return {}
    checkpoint = GgufCheckpoint(name, file, {})
    lists = {field: checkpoint.read(each, checkpoint.shape(each)).tolist() for field, each in LONGROPE.items()}
    own = {"rope_type": "longrope", "attention_factor": metadata.get("rope.scaling.attn_factor"), **lists}
    return {"rope_parameters": {**rope_scaling(metadata), **own}}


def _find_family(metadata: Json) -> tuple[str, GgufLayout]:
    if (kind := metadata.get("general.type", "model")) != "model":
        raise ForedraftError(f"This GGUF file is of the type {kind!r}; give one that holds a whole language model.")
    known = {
        architecture: (name, replace(layout, architecture=architecture))
        for name, family in FAMILIES.items()
        if (layout := family.gguf)
        for architecture in (layout.architecture, *layout.multimodal)
    }
    if (architecture := str(metadata.get("general.architecture"))) not in known:
        raise unknown_architecture(f"the GGUF architecture {architecture!r}")
    return known[architecture]


def check_header(file: GgufFile, layout: GgufLayout) -> None:
    """Refuse a key that is not understood, and a file that leaves RoPE to be guessed."""
    prefix, metadata = f"{layout.architecture}.", own_metadata(file, layout.architecture)
    longrope = Keys(used=["rope.scaling.attn_factor"] if LONGROPE["long_factor"] in file.tensors else [])
    (GGUF_KEYS | layout.keys | longrope).check(metadata, prefix=prefix)
    (_OTHER_KEYS | Keys(inert=[f"{prefix}*"])).check(file.metadata, suspect=ARITHMETIC)
    if layout.has_rope_divisors and ROPE_DIVISORS not in file.tensors:
        raise lacks("The file", ROPE_DIVISORS)


def _refuse_variants(metadata: Json) -> None:
    if metadata.get("pooling_type"):
        raise unsupported("an embedding or ranking model (pooling_type)", "a head that writes text")
    if metadata.get("attention.causal") is False:
        raise unsupported("bidirectional attention", "causal attention")


def _interleaved_tensors(spec: ModelSpec) -> dict[str, int]:
    for each in spec.attentions:
        if each.rope and (turning := 2 * len(each.rope.frequencies)) < each.head_dim:
            raise unsupported(f"rope.dimension_count {turning} in this family", "RoPE over the whole head")
    return {
        f"{NAMES.in_layer(index, part)}.{kind}": layer.attention.head_dim
        for index, layer in enumerate(spec.layers)
        for part in (NAMES.query, NAMES.key)
        for kind in ("weight", "bias")
    }
