"""A block drafter's weights, from its own checkpoint and from its target's."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.dflash.calibration import load_calibration
from foredraft.drafters.dflash.convolution import load_filters
from foredraft.drafters.dflash.heads import CalibrationHead, CandidateSelector, MarkovHead, PreviousTokenHead
from foredraft.drafters.dflash.model import BlockModel
from foredraft.drafters.dflash.source import BlockSource
from foredraft.drafters.dflash.tensors import block_weights
from foredraft.errors import ForedraftError
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.source import ModelSource
from foredraft.models.weights import head_name
from foredraft.ops.protocol import Backend, Matrix, Quantization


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
    hidden, vocabulary = config.decoder.hidden_size, target.config.vocab_size
    own = CheckpointLoader(config.decoder, checkpoint, backend, quantize=quantize)
    borrowed = CheckpointLoader(target.config, theirs, backend, quantize=quantize)

    if "embed_tokens.weight" in checkpoint:
        embedding = own.matrix({"embed_tokens": vocabulary}, hidden)
    elif embedding is None:
        embedding = borrowed.matrix({target.config.names.embedding: vocabulary}, hidden, exact=True)
    weights = replace(block_weights(own, config, embedding), filters=load_filters(own, checkpoint, config))

    draft_vocab: NDArray[np.int64] | None = None
    if size := config.draft_vocab_size:
        head = own.matrix({"lm_head": size}, hidden)
        # In safetensors, d2t holds what to add to each index to get its token. In GGUF it holds the tokens themselves.
        draft_vocab = checkpoint.read_integers("d2t", size) + (0 if source.files.gguf else np.arange(size))
        if not 0 <= draft_vocab.min() <= draft_vocab.max() < vocabulary:
            raise ForedraftError(f"d2t of {source.name} leads out of the vocabulary; download or save it again.")
    elif "lm_head.weight" in checkpoint:
        head = own.matrix({"lm_head": vocabulary}, hidden)
    elif not config.markov_rank and (draft_vocab := source.draft_vocab(config.decoder.vocab_size)) is not None:
        draft_vocab = draft_vocab[draft_vocab < vocabulary]
        head = borrowed.some_rows(head_name(target.config, theirs), [vocabulary, hidden], draft_vocab)
    else:
        head = borrowed.matrix({head_name(target.config, theirs): vocabulary}, hidden)

    previous_token_head: PreviousTokenHead | None = None
    if config.markov_rank:
        previous_token_head = MarkovHead(config, checkpoint, own, backend)
    elif config.selector:
        previous_token_head = CandidateSelector(config, draft_vocab, own, backend)
    elif calibration := load_calibration(own, config):
        previous_token_head = CalibrationHead(config, calibration, embedding, head, backend)
    return BlockModel(config, weights, head, draft_vocab, backend, pages, previous_token_head)
