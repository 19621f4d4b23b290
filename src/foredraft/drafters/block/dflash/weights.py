"""A block drafter's weights, from its own checkpoint and from its target's."""

from dataclasses import replace
from typing import NamedTuple

from foredraft.drafters.block.dflash.calibration import Calibration
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.dflash.convolution import load_filters
from foredraft.drafters.block.dflash.head_weights import (
    HeadWeights,
    Markov,
    Selector,
    load_head_weights,
    read_confidence,
)
from foredraft.drafters.block.dflash.heads import CalibrationHead, CandidateSelector, MarkovHead, PreviousTokenHead
from foredraft.drafters.block.dflash.model import BlockModel, BlockWeights
from foredraft.drafters.block.dflash.tensors import block_weights
from foredraft.drafters.loading.borrowing import DrafterLoader, DrafterReader, DrafterSizes
from foredraft.drafters.loading.draft_vocab import DraftVocab, is_within, read_d2t, read_shortlist
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.models.weights import Weights
from foredraft.ops.protocol import Backend, Matrix
from foredraft.params import Quantization

_EMBEDDING, _HEAD = "embed_tokens", "lm_head"


class _Parts(NamedTuple):
    weights: BlockWeights
    head: Matrix
    shortlist: DraftVocab | None
    """The tokens whose rows of the target's head were copied, unless the head is whole or the drafter's own."""
    head_weights: HeadWeights | None


def load_block_model(
    source: BlockSource,
    target: ModelSource,
    shared: Weights | None,
    backend: Backend,
    pages: int,
    *,
    quantize: Quantization | None,
) -> BlockModel:
    """`shared` is the target's weights, if they are already on this back end."""
    config, checkpoint = source.config, source.weights()
    loader = DrafterReader(config.decoder, checkpoint, target, backend, quantize=quantize, shared=shared)
    weights, head, draft_vocab, head_weights = _load_parts(source, loader)
    if config.draft_vocab_size:
        draft_vocab = read_d2t(source.files, checkpoint, config.draft_vocab_size)
        if not is_within(draft_vocab, target.config.vocab_size):
            raise ForedraftError(f"d2t of {source.name} leads out of the vocabulary; download or save it again.")

    vocabulary = None if draft_vocab is None else backend.arrays.upload(draft_vocab)
    previous_token_head: PreviousTokenHead | None = None
    match head_weights:
        case Markov():
            confidence = read_confidence(config, checkpoint)
            previous_token_head = MarkovHead(config, backend, vocabulary, head_weights, confidence)
        case Selector():
            previous_token_head = CandidateSelector(config, backend, vocabulary, head_weights)
        case Calibration():
            previous_token_head = CalibrationHead(config, backend, vocabulary, head_weights, weights.embedding, head)
    return BlockModel(config, weights, head, vocabulary, backend, pages, previous_token_head)


def block_model_sizes(
    source: BlockSource, target: ModelSource, backend: Backend, quantize: Quantization | None
) -> DrafterSizes:
    """Until the weights are downloaded, the layouts that usually store an embedding and a head are assumed to."""
    config, checkpoint = source.config, source.files.open_if_present(source.weights)
    assumed = () if "dflash_config" in source.files.json else (_EMBEDDING, _HEAD)
    sizes = DrafterSizes(config.decoder, checkpoint, target, backend, quantize=quantize, assumed=assumed)
    _load_parts(source, sizes)
    return sizes


def _load_parts(source: BlockSource, loader: DrafterLoader) -> _Parts:
    config, own = source.config, loader.own
    if loader.stores(_EMBEDDING):
        embedding = own.matrix({_EMBEDDING: loader.target.config.vocab_size}, config.hidden_size)
    else:
        embedding = loader.borrow_embedding(exact=True)
    weights = replace(block_weights(own, config, embedding), filters=load_filters(own, config))
    return _Parts(weights, *_load_head(source, loader), load_head_weights(own, config))


def _load_head(source: BlockSource, loader: DrafterLoader) -> tuple[Matrix, DraftVocab | None]:
    """The drafter's own head, or else a copy of the target's. If that has only a shortlist's rows, their tokens too."""
    config, vocabulary = source.config, loader.target.config.vocab_size
    if loader.stores(_HEAD) or config.draft_vocab_size:
        return loader.own.matrix({_HEAD: config.draft_vocab_size or vocabulary}, config.hidden_size), None
    listed = None if config.markov_rank else read_shortlist(source.files, config.decoder.vocab_size)
    tokens = None if listed is None else listed[listed < vocabulary]
    return loader.copy_head(tokens), tokens
