"""The tensors of a FlexDraft checkpoint in its authors' layout, and how they become the drafter's parts."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.drafters.block.flexdraft.config import FlexConfig
from foredraft.drafters.block.flexdraft.model import Calibration
from foredraft.models.blocks.attention import load_attention
from foredraft.models.loaders import ShapeRecorder, WeightLoader
from foredraft.models.names import TensorNames
from foredraft.models.spec import Attention, LayerSpec, ModelSpec
from foredraft.models.weights import Layer

MASK, MASK_PER_LAYER = "mask_embedding", "mask_per_layer_inputs"
MIX, CORRECT = "anchor_bias_mlp.0", "anchor_bias_mlp.2"
_NAMES = TensorNames(layers="layers", output_gate="self_attn.gate_proj")


def tuned_spec(config: FlexConfig, target: ModelSpec) -> ModelSpec:
    """The target's last layers as the masks see them, under the names that the drafter's checkpoint gives them."""
    layers = tuple(map(_with_own_keys, target.layers[-config.layers :]))
    return replace(target, layers=layers, names=_NAMES, quantization=None)


def _with_own_keys(layer: LayerSpec) -> LayerSpec:
    """Masks need keys and values in every layer, since they skip the earlier one from which the target may take its."""
    return replace(layer, mixer=replace(layer.mixer, kv_from=None)) if isinstance(layer.mixer, Attention) else layer


def tune_layers(loader: WeightLoader, frozen: Sequence[Layer]) -> list[Layer]:
    """The target's layers. Those with attention are copies that have the drafter's projectors and share the rest."""
    return [
        replace(layer, spec=_with_own_keys(layer.spec), mixer=load_attention(loader, index))
        if isinstance(layer.spec.mixer, Attention)
        else layer
        for index, layer in enumerate(frozen)
    ]


def mask_shapes(config: FlexConfig, target: ModelSpec) -> dict[str, list[int]]:
    """The tensors that stand in for a token's embeddings."""
    widths = {MASK: target.hidden_size, MASK_PER_LAYER: config.layers * target.per_layer_size}
    slots = [config.block_size] if config.mask_per_slot else []
    return {name: [*slots, width] for name, width in widths.items() if width}


def original_names(config: FlexConfig, target: ModelSpec) -> dict[str, str]:
    """For each tensor of the projectors, the target's that it starts from.

    Where the target shares keys and values, their projectors start from those of the layer that made them.
    """

    def parts(spec: ModelSpec, index: int) -> list[str]:
        load_attention(recorder := ShapeRecorder(spec), index)
        return [name.removeprefix(spec.names.in_layer(index, "")) for name in recorder.shapes]

    spec, names = tuned_spec(config, target), {}
    for index, source in enumerate(config.cache_layers(target)):
        if isinstance(spec.layers[index].mixer, Attention):
            layer = config.first_layer + index
            own = parts(target, layer)
            for ours, theirs in zip(parts(spec, index), parts(target, source), strict=True):
                names[spec.names.in_layer(index, ours)] = target.names.in_layer(
                    layer if theirs in own else source, theirs
                )
    return names


def load_calibration(loader: WeightLoader, config: FlexConfig) -> Calibration | None:
    if not config.rank:
        return None
    outputs = config.hidden_size if config.through_head else loader.spec.vocab_size
    mix = loader.matrix({MIX: config.rank}, 2 * config.hidden_size, bias=True)
    return Calibration(mix, loader.matrix({CORRECT: outputs}, config.rank, bias=True), config.through_head)


def tensor_shapes(config: FlexConfig, target: ModelSpec) -> dict[str, list[int]]:
    """Stored training state lists its tensors in this order, in which each layer begins with its o_proj."""
    spec, shapes = tuned_spec(config, target), mask_shapes(config, target)
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, Attention):
            load_attention(projectors := ShapeRecorder(spec), index)
            shapes |= sorted(projectors.shapes.items(), key=lambda item: spec.names.out not in item[0])
    calibration = ShapeRecorder(spec)
    load_calibration(calibration, config)
    return shapes | calibration.shapes
