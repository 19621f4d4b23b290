"""The weights of the heads that read the previous token; see `heads`."""

from typing import NamedTuple

import numpy as np

from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.drafters.block.dflash.calibration import Calibration, load_calibration
from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.models.loaders import WeightLoader
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Matrix

MARKOV_IN, MARKOV_OUT = "markov_head.markov_w1", "markov_head.markov_w2"
CONFIDENCE = "confidence_head.proj"
PREDECESSORS, SUCCESSORS = "candidate_selector.predecessor_codebook", "candidate_selector.successor_codebook"
SELECTOR_PROJECTION = "candidate_selector.hidden_projection"


class Markov(NamedTuple):
    embedding: Matrix
    output: Matrix


class Confidence(NamedTuple):
    weight: Array
    bias: Array


class Selector(NamedTuple):
    predecessors: Matrix
    successors: Matrix
    projection: Matrix


HeadWeights = Markov | Selector | Calibration


def load_head_weights(loader: WeightLoader, config: BlockConfig) -> HeadWeights | None:
    """The drafter's one head, if it has any, without the optional confidence head."""
    vocabulary = config.decoder.vocab_size
    if rank := config.markov_rank:
        outputs = config.draft_vocab_size or vocabulary
        return Markov(loader.matrix({MARKOV_IN: vocabulary}, rank), loader.matrix({MARKOV_OUT: outputs}, rank))
    if config.selector:
        rank = config.selector.rank
        predecessors, successors = (loader.matrix({name: vocabulary}, rank) for name in (PREDECESSORS, SUCCESSORS))
        return Selector(predecessors, successors, loader.matrix({SELECTOR_PROJECTION: rank}, config.hidden_size))
    return load_calibration(loader, config)


def confidence_shapes(config: BlockConfig, checkpoint: Checkpoint) -> dict[str, list[int]]:
    """The tensors of the confidence head, if there is one. Its width tells whether it reads the previous token."""
    if not config.markov_rank or (name := f"{CONFIDENCE}.weight") not in checkpoint:
        return {}
    reads_token = checkpoint.shape(name)[-1:] != (config.hidden_size,)
    return {name: [1, config.hidden_size + reads_token * config.markov_rank], f"{CONFIDENCE}.bias": [1]}


def read_confidence(config: BlockConfig, checkpoint: Checkpoint) -> Confidence | None:
    shapes = confidence_shapes(config, checkpoint)
    tensors = [checkpoint.read(name, shape).astype(np.float32).ravel() for name, shape in shapes.items()]
    return Confidence(*tensors) if tensors else None
