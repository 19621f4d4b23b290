"""A FlexDraft drafter's weights: its own, and the target's, which it refers to and does not copy."""

import numpy as np

from foredraft.drafters.flexdraft.model import FlexModel, FlexWeights
from foredraft.drafters.flexdraft.source import FlexSource
from foredraft.drafters.flexdraft.tensors import MASK, load_calibration, tune_layers, tuned_spec
from foredraft.models.decoder import Decoder
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.source import ModelSource
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Quantization


def load_flex_model(
    source: FlexSource, target: ModelSource, decoder: Decoder, *, quantize: Quantization | None
) -> FlexModel:
    """`decoder` is the target, or at least its tuned layers."""
    config, backend, theirs = source.config, decoder.backend, target.weights()
    checkpoint, hidden, vocabulary = source.weights(target.config), config.hidden_size, target.config.vocab_size
    own = CheckpointLoader(tuned_spec(config, target.config), checkpoint, backend, quantize=quantize)
    borrowed = CheckpointLoader(target.config, theirs, backend, quantize=quantize)

    mask_embeddings = checkpoint.read(MASK, checkpoint.shape(MASK))
    masks = backend.matrix(config.block_size, hidden, checkpoint.dtype(MASK))
    masks.load(0, np.broadcast_to(mask_embeddings, (config.block_size, hidden)).copy())

    head, draft_vocab = decoder.weights.head, source.draft_vocab(vocabulary)
    if config.rank and not config.through_head:
        draft_vocab = None  # the calibration has a logit for every token
    if draft_vocab is not None:
        head = borrowed.some_rows(head_name(target.config, theirs), [vocabulary, hidden], draft_vocab)
    weights = FlexWeights(
        masks=masks,
        layers=tune_layers(own, decoder.weights.layers[-config.layers :]),
        calibration=load_calibration(own, config),
        norm=decoder.weights.norm,
        embedding=decoder.weights.embedding,
    )
    return FlexModel(config, weights, head, draft_vocab, decoder)
