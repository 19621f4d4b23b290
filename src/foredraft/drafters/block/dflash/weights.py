"""A block drafter's weights, from its own checkpoint and from its target's."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.block.dflash.calibration import load_calibration
from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.drafters.block.dflash.convolution import convolution_shapes, load_filters
from foredraft.drafters.block.dflash.heads import (
    CalibrationHead,
    CandidateSelector,
    MarkovHead,
    PreviousTokenHead,
    head_shapes,
)
from foredraft.drafters.block.dflash.model import BlockModel
from foredraft.drafters.block.dflash.source import BlockSource
from foredraft.drafters.block.dflash.tensors import block_weights
from foredraft.errors import ForedraftError
from foredraft.models.loaders import CheckpointLoader, TypedLoader
from foredraft.models.sizes import SizeRecorder
from foredraft.models.source import ModelSource
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Backend, Matrix, Quantization

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


def load_block_model(
    source: BlockSource,
    target: ModelSource,
    embedding: Matrix | None,
    backend: Backend,
    pages: int,
    *,
    quantize: Quantization | None,
) -> BlockModel:
    """`embedding` is the target's, if that is already on this back end."""
    config, checkpoint, theirs = source.config, source.weights(), target.weights()
    own = CheckpointLoader(config.decoder, checkpoint, backend, quantize=quantize)
    borrowed = CheckpointLoader(target.config, theirs, backend, quantize=quantize)

    if embedding is None or _EMBEDDING in checkpoint:
        embedding = _load_embedding(config, own, borrowed, _EMBEDDING in checkpoint)
    weights = replace(block_weights(own, config, embedding), filters=load_filters(own, checkpoint, config))

    head, draft_vocab = _load_head(source, own, borrowed, head_name(target.config, theirs), _HEAD in checkpoint)
    if size := config.draft_vocab_size:
        # In safetensors, d2t holds what to add to each index to get its token. In GGUF it holds the tokens themselves.
        draft_vocab = checkpoint.read_integers("d2t", size) + (0 if source.files.gguf else np.arange(size))
        if not 0 <= draft_vocab.min() <= draft_vocab.max() < target.config.vocab_size:
            raise ForedraftError(f"d2t of {source.name} leads out of the vocabulary; download or save it again.")

    previous_token_head: PreviousTokenHead | None = None
    if config.markov_rank:
        previous_token_head = MarkovHead(config, checkpoint, own, backend)
    elif config.selector:
        previous_token_head = CandidateSelector(config, draft_vocab, own, backend)
    elif calibration := load_calibration(own, config):
        previous_token_head = CalibrationHead(config, calibration, embedding, head, backend)
    return BlockModel(config, weights, head, draft_vocab, backend, pages, previous_token_head)


def block_model_bytes(
    source: BlockSource, target: ModelSource, backend: Backend, quantize: Quantization | None
) -> tuple[int, int]:
    """What `load_block_model` will take, and what it will add if it is not given the target's embedding.

    Until the weights are downloaded, the layouts that usually store an embedding and a head are assumed to have them.
    """
    config, checkpoint = source.config, source.files.open_if_present(source.weights)
    own = SizeRecorder(config.decoder, checkpoint, backend, quantize=quantize)
    borrowed = SizeRecorder(target.config, target.header, backend, quantize=quantize)
    tables = checkpoint or (() if "dflash_config" in source.files.json else (_EMBEDDING, _HEAD))
    embedding = _load_embedding(config, own, borrowed, _EMBEDDING in tables)
    block_weights(own, config, embedding)
    _load_head(source, own, borrowed, target.expected_head, _HEAD in tables)
    load_calibration(own, config)
    for shapes, pieces in ((head_shapes(config), 1), (convolution_shapes(config), 2)):  # A filter is loaded in halves.
        for name, shape in pieces * [item for item in shapes.items() if item[0].endswith(".weight")]:
            own.matrix({name.removesuffix(".weight"): shape[0] // pieces}, shape[1])
    shared_bytes = 0 if _EMBEDDING in tables else embedding.nbytes
    return own.nbytes + borrowed.nbytes - shared_bytes, shared_bytes


def _load_embedding(config: BlockConfig, own: TypedLoader, borrowed: TypedLoader, has_embedding: bool) -> Matrix:
    """The drafter's own embedding, or else a copy of the target's."""
    if has_embedding:
        return own.matrix({"embed_tokens": borrowed.spec.vocab_size}, config.hidden_size)
    return borrowed.matrix({borrowed.spec.names.embedding: borrowed.spec.vocab_size}, config.hidden_size, exact=True)


def _load_head(
    source: BlockSource, own: TypedLoader, borrowed: TypedLoader, targets_head: str, has_head: bool
) -> tuple[Matrix, NDArray[np.int64] | None]:
    """The drafter's own head, or else a copy of the target's. If that has only a shortlist's rows, their tokens too."""
    config, hidden, vocabulary = source.config, source.config.hidden_size, borrowed.spec.vocab_size
    if has_head or config.draft_vocab_size:
        return own.matrix({"lm_head": config.draft_vocab_size or vocabulary}, hidden), None
    if config.markov_rank or (tokens := source.draft_vocab(config.decoder.vocab_size)) is None:
        return borrowed.matrix({targets_head: vocabulary}, hidden), None
    tokens = tokens[tokens < vocabulary]
    return borrowed.some_rows(targets_head, [vocabulary, hidden], tokens), tokens
