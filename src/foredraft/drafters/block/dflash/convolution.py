"""DFlash2's layer. Short causal convolutions along the block filter the input and the output of each sublayer.

They let a row read its neighbour directly. A row's kernels are learnt ones plus offsets that it computes from the
sublayer's normalised input. The keys and values of the context are not filtered.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from foredraft.drafters.block.dflash.config import NAMES, BlockConfig
from foredraft.models.blocks.feed_forward import MlpWeights
from foredraft.models.layers import LayerRunner
from foredraft.models.loaders import TypedLoader
from foredraft.models.weights import Layer
from foredraft.ops.arrays import Floats
from foredraft.ops.protocol import Matrix, Norm, Value

_SUBLAYERS = ("attention_conv", "mlp_conv")


@dataclass(frozen=True)
class Convolution:
    kernel: Floats
    """[taps, hidden]."""
    offsets: Matrix
    """Projects the sublayer's normalised input to [taps * groups]."""


Filters = tuple[Convolution, ...]
"""The convolution of a sublayer's input, and then that of its output."""


class ConvolvedLayerRunner(LayerRunner[Value]):
    def run(self, layer: Layer, index: int, x: Value, filters: tuple[Filters, ...]) -> Value:
        """One layer, from hidden states [rows, hidden] to the same. `filters` are its attention's and its MLP's."""
        ops, mlp = self._ops, layer.ffn
        assert isinstance(mlp, MlpWeights)

        def attend(inputs: Value) -> Value:
            return ops.linear(self.attention_heads(layer, index, inputs, None), layer.mixer.out)

        x = self._add_filtered(x, layer.attention_norm, attend, filters[0])
        return self._add_filtered(x, layer.mlp_norm, lambda inputs: mlp.run(ops, inputs, None), filters[1])

    def _add_filtered(self, x: Value, norm: Norm, sublayer: Callable[[Value], Value], filters: Filters) -> Value:
        """x + after(sublayer(before(norm(x)))), where `filters` are the convolutions `before` and `after`."""
        ops, (before, after) = self._ops, filters
        normed = ops.rms_norm(x, norm)
        output = sublayer(ops.convolve(normed, ops.linear(normed, before.offsets), before.kernel))
        return ops.add(x, ops.convolve(output, ops.linear(normed, after.offsets), after.kernel))


def convolution_shapes(config: BlockConfig) -> dict[str, list[int]]:
    """In both tensors of a sublayer, the first half filters its input and the second half its output."""
    if not (spec := config.convolution):
        return {}
    parts = {
        "base_kernel": [2, spec.taps, config.hidden_size],
        "kernel_projection.weight": [2 * spec.taps * spec.groups, config.hidden_size],
    }
    return {
        f"{NAMES.in_layer(index, sublayer)}.{part}": shape
        for index in range(len(config.decoder.layers))
        for sublayer in _SUBLAYERS
        for part, shape in parts.items()
    }


def load_filters(loader: TypedLoader, config: BlockConfig) -> list[tuple[Filters, ...]]:
    """The filters of each layer's two sublayers, or an empty list if the drafter has no convolutions."""
    shapes = convolution_shapes(config)

    def load(name: str) -> Filters:
        kernels = loader.array(f"{name}.base_kernel", shapes[f"{name}.base_kernel"])
        shape = shapes[f"{name}.kernel_projection.weight"]
        halves = (
            loader.some_rows(f"{name}.kernel_projection", shape, rows) for rows in np.arange(shape[0]).reshape(2, -1)
        )
        return tuple(map(Convolution, kernels, halves))

    layers = range(len(config.decoder.layers) if shapes else 0)
    return [tuple(load(NAMES.in_layer(index, sublayer)) for sublayer in _SUBLAYERS) for index in layers]
