"""Finds the tensors of a checkpoint that its model would pass over, though they may change what it computes."""

import re
from collections.abc import Collection

from foredraft.checkpoints.safetensors import OTHER_SENSES, Checkpoint
from foredraft.errors import ForedraftError
from foredraft.models.gguf_names import ROPE_TENSORS
from foredraft.models.spec import ModelSpec

_SCALES = re.compile(r"(scales?|scale_inv|scale_ub|zero_point|qzeros|g_idx|qweight|_blocks|_packed|_shape)$")
"""Finds the parts of a quantised matrix, and the scales of activations and of the cache, which are not quantised."""


def refuse_strays(spec: ModelSpec, checkpoint: Checkpoint, known: Collection[str], subject: str) -> None:
    """`known` names the tensors that are read, and `checkpoint` has the views that find them."""
    names, idle = spec.names, _idle_prefixes(spec)
    for name in sorted(checkpoint.names().difference(known, [f"{names.head}.weight"], ROPE_TENSORS)):
        if not name.startswith(idle) and not _is_inert(spec, checkpoint, name):
            raise ForedraftError(
                f"The tensor {name} is no part of the {spec.architecture} model that the config of {subject} "
                "describes; use a model with the standard layers, and the config that was saved with it."
            )


def _idle_prefixes(spec: ModelSpec) -> tuple[str, ...]:
    """An MTP head, and the keys and values that Gemma 4 stores for layers that read those of another."""
    names = spec.names
    prefixes = ["mtp.", *([spec.mtp_spec().names.in_layer(0, "")] if spec.mtp_layer else [])]
    for index, layer in enumerate(spec.layers):
        if layer.mixer.cache is None:
            prefixes += (names.in_layer(index, part) for part in (names.key, names.value, names.key_norm))
    return tuple(prefixes)


def _is_inert(spec: ModelSpec, checkpoint: Checkpoint, name: str) -> bool:
    """Training leaves heads beside the model, old files store RoPE's frequencies, and AutoGPTQ adds biases of zero."""
    if spec.names.layers.startswith("model.") and not name.startswith(("model.", "layers.", f"{spec.names.head}.")):
        return True
    if OTHER_SENSES.search(name) or name.endswith(".inv_freq") or (spec.quantization and _SCALES.search(name)):
        return True
    is_bias = name.endswith("proj.bias") and spec.quantization is not None and len(checkpoint.shape(name)) == 1
    return is_bias and not checkpoint.read(name, checkpoint.shape(name)).any()
