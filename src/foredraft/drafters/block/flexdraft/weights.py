"""A FlexDraft drafter's weights: its own, and the target's, which it refers to and does not copy."""

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.block.flexdraft.model import FlexModel, FlexWeights
from foredraft.drafters.block.flexdraft.source import FlexSource
from foredraft.drafters.block.flexdraft.tensors import MASK, load_calibration, tune_layers, tuned_spec
from foredraft.models.blocks.attention import load_attention
from foredraft.models.decoder import Decoder
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import ModelSource
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Backend, Quantization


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

    head, draft_vocab = decoder.weights.head, _draft_vocab(source, vocabulary)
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


def flex_model_bytes(source: FlexSource, target: ModelSource, backend: Backend, quantize: Quantization | None) -> int:
    """What `load_flex_model` will add to the target's weights."""
    config, vocabulary = source.config, target.config.vocab_size
    checkpoint = source.files.open_if_present(lambda: source.weights(target.config))
    own = SizeRecorder(tuned_spec(config, target.config), checkpoint, backend, quantize=quantize)
    borrowed = SizeRecorder(target.config, target.header, backend, quantize=quantize)
    for index in range(config.layers):
        load_attention(own, index)
    load_calibration(own, config)
    if (draft_vocab := _draft_vocab(source, vocabulary)) is not None:
        borrowed.some_rows(target.expected_head, [vocabulary, config.hidden_size], draft_vocab)
    masks = backend.matrix_bytes(
        config.block_size, config.hidden_size, (checkpoint and checkpoint.dtype(MASK)) or own.spec.dtype
    )
    return own.nbytes + borrowed.nbytes + masks


def _draft_vocab(source: FlexSource, vocabulary: int) -> NDArray[np.int64] | None:
    """A calibration that does not go through the head has a logit for every token."""
    tokens = source.draft_vocab(vocabulary)
    return None if source.config.rank and not source.config.through_head else tokens
