"""The tensors of a block drafter under their names in safetensors, and how they become the drafter's parts."""

from typing import cast

from foredraft.drafters.block.dflash.config import BlockConfig
from foredraft.drafters.block.dflash.convolution import convolution_shapes
from foredraft.drafters.block.dflash.head_weights import load_head_weights
from foredraft.drafters.block.dflash.model import BlockWeights
from foredraft.models.blocks.attention import load_keys_values
from foredraft.models.loaders import ShapeRecorder, WeightLoader
from foredraft.models.weights import load_final_norm, load_layer
from foredraft.ops.protocol import Matrix


def block_weights(loader: WeightLoader, config: BlockConfig, embedding: Matrix) -> BlockWeights:
    """Training state lists the tensors in the order in which they are first loaded here, so that order must stay."""
    hidden, layers = config.hidden_size, range(len(config.decoder.layers))
    return BlockWeights(
        # A few of the target's hidden states are thousands of times the others, which 8-bit inputs would round away.
        fuse=loader.matrix({"fc": hidden}, len(config.aux_hidden_layers) * hidden, exact=True),
        fused_norm=loader.norm("hidden_norm", hidden),
        norm=load_final_norm(loader),
        layers=[load_layer(loader, index, fuses_norms=not config.convolution) for index in layers],
        keys_values=[load_keys_values(loader, index) for index in layers],
        embedding=embedding,
    )


def tensor_shapes(config: BlockConfig) -> dict[str, list[int]]:
    """The tensors that a checkpoint must have. The embedding, the output head and the confidence head are optional."""
    recorder = ShapeRecorder(config.decoder)
    block_weights(recorder, config, cast(Matrix, None))
    load_head_weights(recorder, config)
    return recorder.shapes | convolution_shapes(config)
