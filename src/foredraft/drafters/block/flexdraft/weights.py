"""A FlexDraft drafter's weights: its own, and the target's, which it refers to and does not copy."""

from collections.abc import Sequence

import numpy as np

from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.block.flexdraft.model import Calibration, FlexModel, FlexWeights
from foredraft.drafters.block.flexdraft.tensors import (
    MASK,
    MASK_PER_LAYER,
    load_calibration,
    mask_shapes,
    tune_layers,
    tuned_spec,
)
from foredraft.drafters.loading.borrowing import DrafterLoader, DrafterReader, DrafterSizes
from foredraft.drafters.loading.draft_vocab import DraftVocab, read_shortlist
from foredraft.models.decoder import Decoder
from foredraft.models.loaders import ShapeRecorder
from foredraft.models.source import ModelSource
from foredraft.models.weights import Layer, load_layer
from foredraft.ops.protocol import Backend, Matrix
from foredraft.params import Quantization


def load_flex_model(
    source: FlexSource, target: ModelSource, decoder: Decoder, *, quantize: Quantization | None
) -> FlexModel:
    """`decoder` is the target, or at least its tuned layers."""
    config, backend, frozen = source.config, decoder.backend, decoder.weights
    spec, checkpoint = tuned_spec(config, target.config), source.weights(target.config)
    loader = DrafterReader(spec, checkpoint, target, backend, quantize=quantize, shared=frozen)

    tables = {}
    for name, shape in mask_shapes(config, spec).items():
        tables[name] = backend.matrix(config.block_size, shape[-1], checkpoint.dtype(name))
        tables[name].load(0, np.broadcast_to(checkpoint.read(name, shape), (config.block_size, shape[-1])).copy())

    head, draft_vocab, layers, calibration = _load_parts(source, loader, frozen.layers[-config.layers :])
    weights = FlexWeights(
        masks=tables[MASK],
        per_layer=tables.get(MASK_PER_LAYER),
        layers=layers,
        calibration=calibration,
        norm=frozen.norm,
        embedding=frozen.embedding,
    )
    vocabulary = None if draft_vocab is None else backend.arrays.upload(draft_vocab)
    return FlexModel(config, weights, head, vocabulary, decoder)


def flex_model_bytes(source: FlexSource, target: ModelSource, backend: Backend, quantize: Quantization | None) -> int:
    """What `load_flex_model` will add to the target's weights."""
    config, checkpoint = source.config, source.files.open_if_present(lambda: source.weights(target.config))
    spec = tuned_spec(config, target.config)
    sizes = DrafterSizes(spec, checkpoint, target, backend, quantize=quantize)
    _load_parts(source, sizes, frozen=[load_layer(ShapeRecorder(spec), index) for index in range(config.layers)])
    return sizes.weight_bytes + sum(
        backend.matrix_bytes(config.block_size, shape[-1], checkpoint.dtype(name) if checkpoint else spec.dtype)
        for name, shape in mask_shapes(config, spec).items()
    )


def _load_parts(
    source: FlexSource, loader: DrafterLoader, frozen: Sequence[Layer]
) -> tuple[Matrix, DraftVocab | None, list[Layer], Calibration | None]:
    """The head, its tokens unless it is whole, the tuned copies of the `frozen` layers, and the calibration."""
    config, tokens = source.config, read_shortlist(source.files, loader.target.config.vocab_size)
    if config.rank and not config.through_head:  # Such a calibration has a logit for every token.
        tokens = None
    head = loader.borrow_head() if tokens is None else loader.copy_head(tokens)
    return head, tokens, tune_layers(loader.own, frozen), load_calibration(loader.own, config)
