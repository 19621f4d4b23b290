"""A FlexDraft drafter's weights: its own, and the target's, which it refers to and does not copy."""

from collections.abc import Sequence
from dataclasses import replace

from foredraft.drafters.flexdraft.config import FlexConfig
from foredraft.drafters.flexdraft.model import Calibration, FlexModel, FlexWeights
from foredraft.drafters.flexdraft.source import CORRECT, MASK, MIX, FlexSource, tensor_shapes
from foredraft.models.config import ModelConfig
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import CheckpointLoader, Layer, WeightLoader, head_name, load_projectors
from foredraft.ops.protocol import Quantization


def load_flex_model(
    source: FlexSource, target: ModelSource, decoder: Decoder, *, quantize: Quantization | None
) -> FlexModel:
    """`decoder` is the target, or at least its tuned layers."""
    config, backend, theirs = source.config, decoder.backend, target.weights()
    checkpoint, hidden, vocabulary = source.weights(target.config), config.hidden_size, target.config.vocab_size
    own, borrowed = (
        CheckpointLoader(c, backend, quantize=quantize, norm_eps=target.config.norm_eps) for c in (checkpoint, theirs)
    )

    input_embeds = checkpoint.read(MASK, tensor_shapes(config, target.config)[MASK])
    masks = backend.matrix(config.block_size, hidden, input_embeds.dtype)
    masks.load(0, input_embeds.expand(config.block_size, hidden))

    head, draft_vocab = decoder.weights.head, source.draft_vocab(vocabulary)
    if config.rank and not config.through_head:
        draft_vocab = None  # the calibration has a logit for every token
    if draft_vocab is not None:
        head = borrowed.some_rows(head_name(target.config, theirs), [vocabulary, hidden], draft_vocab)
    weights = FlexWeights(
        masks=masks,
        layers=tune_layers(own, target.config, decoder.weights.layers[-config.layers :]),
        calibration=load_calibration(own, config, vocabulary),
        norm=decoder.weights.norm,
        embedding=decoder.weights.embedding,
    )
    return FlexModel(config, weights, head, draft_vocab, decoder)


def tune_layers(parts: WeightLoader, target: ModelConfig, frozen: Sequence[Layer]) -> list[Layer]:
    return [replace(layer, **load_projectors(parts, target, f"layers.{index}")) for index, layer in enumerate(frozen)]


def load_calibration(parts: WeightLoader, config: FlexConfig, vocabulary: int) -> Calibration | None:
    if not config.rank:
        return None
    mix = parts.matrix({MIX: config.rank}, 2 * config.hidden_size, bias=True)
    correct = parts.matrix({CORRECT: config.hidden_size if config.through_head else vocabulary}, config.rank, bias=True)
    return Calibration(mix, correct, config.through_head)
