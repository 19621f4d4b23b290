"""A block drafter's weights, from its own checkpoint and from its target's."""

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.dflash.config import BlockConfig
from foredraft.drafters.dflash.model import BlockModel, BlockWeights
from foredraft.drafters.dflash.source import BlockSource
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.models.weights import EMBEDDING, CheckpointLoader, WeightLoader, head_name, load_layer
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
    own = CheckpointLoader(checkpoint, backend, quantize=quantize, norm_eps=config.decoder.norm_eps)
    borrowed = CheckpointLoader(theirs, backend, quantize=quantize, norm_eps=target.config.norm_eps)

    if "embed_tokens.weight" in checkpoint:
        embedding = own.matrix({"embed_tokens": vocabulary}, hidden)
    weights = block_weights(own, config, embedding or borrowed.matrix({EMBEDDING: vocabulary}, hidden, exact=True))

    draft_vocab: NDArray[np.int64] | None = None
    if size := config.draft_vocab_size:
        head = own.matrix({"lm_head": size}, hidden)
        draft_vocab = np.arange(size) + checkpoint.read_integers("d2t", size)
        if not 0 <= draft_vocab.min() <= draft_vocab.max() < vocabulary:
            raise ForedraftError(f"d2t of {source.name} leads out of the vocabulary; it must hold offsets, not ids.")
    elif "lm_head.weight" in checkpoint:
        head = own.matrix({"lm_head": vocabulary}, hidden)
    elif (draft_vocab := source.draft_vocab(config.decoder.vocab_size)) is not None:
        draft_vocab = draft_vocab[draft_vocab < vocabulary]
        head = borrowed.some_rows(head_name(target.config, theirs), [vocabulary, hidden], draft_vocab)
    else:
        head = borrowed.matrix({head_name(target.config, theirs): vocabulary}, hidden)
    return BlockModel(config, weights, head, draft_vocab, backend, pages)


def block_weights(parts: WeightLoader, config: BlockConfig, embedding: Matrix) -> BlockWeights:
    decoder = config.decoder
    hidden, keys = decoder.hidden_size, decoder.kv_heads * decoder.head_dim
    names = [f"layers.{index}" for index in range(decoder.layers)]
    return BlockWeights(
        # A few of the target's states are thousands of times the others, which 8-bit inputs would round away.
        fuse=parts.matrix({"fc": hidden}, len(config.aux_hidden_layers) * hidden, exact=True),
        fused_norm=parts.norm("hidden_norm", hidden),
        keys_values=[
            parts.matrix({f"{name}.self_attn.k_proj": keys, f"{name}.self_attn.v_proj": keys}, hidden) for name in names
        ],
        layers=[load_layer(parts, decoder, name) for name in names],
        norm=parts.norm("norm", hidden),
        embedding=embedding,
    )
