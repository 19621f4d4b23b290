"""The tensors of a FlexDraft checkpoint in its authors' layout, and how they become the drafter's parts."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.drafters.block.flexdraft.config import FlexConfig
from foredraft.drafters.block.flexdraft.model import Calibration
from foredraft.errors import ForedraftError
from foredraft.models.blocks.attention import load_attention
from foredraft.models.loaders import ShapeRecorder, WeightLoader
from foredraft.models.names import TensorNames
from foredraft.models.spec import Attention, ModelSpec
from foredraft.models.weights import Layer

MASK, MIX, CORRECT = "mask_embedding", "anchor_bias_mlp.0", "anchor_bias_mlp.2"


def tuned_spec(config: FlexConfig, target: ModelSpec) -> ModelSpec:
    """The target's last layers, under the names that the drafter's checkpoint gives them."""
    check_tunable(config, target)
    return replace(
        target, layers=target.layers[-config.layers :], names=TensorNames(layers="layers"), quantization=None
    )


def check_tunable(config: FlexConfig, target: ModelSpec) -> None:
    """A branch of masks needs plain attention, in which its rows see one another."""
    for layer in target.layers[-config.layers :]:
        if not isinstance(mixer := layer.mixer, Attention):
            obstacle = "are recurrent"
        elif mixer.gated or mixer.sinks or mixer.value_norm:
            obstacle = "have attention with gates, sinks or normalised values"
        elif layer.moe:
            obstacle = "have experts, of which every mask would add its own"
        else:
            continue
        raise ForedraftError(
            f"FlexDraft drafts in the model's last {config.layers} layers, and some of those {obstacle}; use dflash, "
            "d2sd or auto."
        )


def tune_layers(loader: WeightLoader, frozen: Sequence[Layer]) -> list[Layer]:
    """Copies of the target's layers that have the drafter's attention projectors and share everything else."""
    return [replace(layer, mixer=load_attention(loader, index)) for index, layer in enumerate(frozen)]


def load_calibration(loader: WeightLoader, config: FlexConfig) -> Calibration | None:
    if not config.rank:
        return None
    outputs = config.hidden_size if config.through_head else loader.spec.vocab_size
    mix = loader.matrix({MIX: config.rank}, 2 * config.hidden_size, bias=True)
    return Calibration(mix, loader.matrix({CORRECT: outputs}, config.rank, bias=True), config.through_head)


def tensor_shapes(config: FlexConfig, target: ModelSpec) -> dict[str, list[int]]:
    """Stored training state lists its tensors in this order, in which each layer begins with its o_proj."""
    spec = tuned_spec(config, target)
    shapes = {MASK: [config.block_size, spec.hidden_size] if config.mask_per_slot else [spec.hidden_size]}
    for index in range(config.layers):
        layer = ShapeRecorder(spec)
        load_attention(layer, index)
        shapes |= sorted(layer.shapes.items(), key=lambda item: spec.names.out not in item[0])
    calibration = ShapeRecorder(spec)
    load_calibration(calibration, config)
    return shapes | calibration.shapes
