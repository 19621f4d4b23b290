"""A FlexDraft drafter's weights: its own, and the target's, which it refers to and does not copy."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.model.config import ModelConfig
from foredraft.model.decoder import Decoder
from foredraft.model.flex import Calibration, FlexModel, FlexWeights
from foredraft.model.flex_config import FlexConfig
from foredraft.model.flex_source import CORRECT, MASK, MIX, FlexSource, tensor_shapes
from foredraft.model.source import ModelSource
from foredraft.model.weights import Layer, Loader, Parts, head_name, load_projectors
from foredraft.ops.backend import Quantization


def load_flex_model(
    source: FlexSource, target: ModelSource, decoder: Decoder, *, quantize: Quantization | None
) -> FlexModel:
    """`decoder` is the target, or at least its tuned layers."""
    config, backend, theirs = source.config, decoder.backend, target.weights()
    checkpoint, hidden, vocabulary = source.weights(target.config), config.hidden_size, target.config.vocab_size
    own, borrowed = (
        Loader(c, backend, quantize=quantize, norm_eps=target.config.norm_eps) for c in (checkpoint, theirs)
    )

    vectors = checkpoint.read(MASK, tensor_shapes(config, target.config)[MASK])
    masks = backend.matrix(config.block_size, hidden, vectors.dtype)
    masks.load(0, vectors.expand(config.block_size, hidden))

    head, shortlist = decoder.weights.head, source.shortlist(vocabulary)
    if config.rank and not config.through_head:
        shortlist = None  # the calibration has a logit for every token
    if shortlist is not None:
        head = borrowed.some_rows(head_name(target.config, theirs), [vocabulary, hidden], shortlist)
    weights = FlexWeights(
        masks=masks,
        layers=tune_layers(own, target.config, decoder.weights.layers[-config.layers :]),
        calibration=load_calibration(own, config, vocabulary),
        norm=decoder.weights.norm,
        embedding=decoder.weights.embedding,
    )
    return FlexModel(config, weights, head, shortlist, decoder)


def tune_layers(parts: Parts, target: ModelConfig, frozen: Sequence[Layer]) -> list[Layer]:
    return [replace(layer, **load_projectors(parts, target, f"layers.{index}")) for index, layer in enumerate(frozen)]


def load_calibration(parts: Parts, config: FlexConfig, vocabulary: int) -> Calibration | None:
    if not config.rank:
        return None
    mix = parts.matrix({MIX: config.rank}, 2 * config.hidden_size, bias=True)
    correct = parts.matrix({CORRECT: config.hidden_size if config.through_head else vocabulary}, config.rank, bias=True)
    return Calibration(mix, correct, config.through_head)
