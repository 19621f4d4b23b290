"""A FlexDraft drafter for `replay`. No target runs there, so it fills its layers' cache from recorded hidden states."""

from dataclasses import replace

from foredraft.cache.transient import TransientSize
from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.block.flexdraft.drafter import FlexDrafter
from foredraft.drafters.block.flexdraft.runner import FlexRunner
from foredraft.drafters.block.flexdraft.tensors import tuned_spec
from foredraft.drafters.block.flexdraft.weights import load_flex_model
from foredraft.drafters.block.runner import Filled
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.sequences import Verified
from foredraft.drafters.loading.protocol import draft_quantization
from foredraft.methods import Method
from foredraft.models.decoder import Decoder
from foredraft.models.layers import LayerRunner
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_layer, load_weights
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend, Ops, Value
from foredraft.train.replay import BATCH


def replaying_drafter(
    source: FlexSource, target: ModelSource, method: Method, backend: Backend, pages: int
) -> FlexDrafter:
    """The samples that it is given must hold the hidden states of `FlexConfig.input_layers`."""
    return FlexDrafter(_ReplayingRunner(source, target, backend, pages), None, method)


class _ReplayingRunner(FlexRunner):
    """Each tuned layer has a cache of its own. Each seat has one recurrent state, which follows its latest row."""

    def __init__(self, source: FlexSource, target: ModelSource, backend: Backend, pages: int) -> None:
        config, spec = source.config, target.config.within(target.config.context_limit(None))
        tuned, sources = range(config.first_layer, config.target_layers), config.cache_layers(spec)
        weights = load_weights(spec, target.weights(), backend, quantize=None, layers=tuned)
        loader = CheckpointLoader(spec, target.weights(), backend, quantize=None)
        layers = {index: load_layer(loader, index) for index in {*sources} - {*tuned}}
        layers |= zip(tuned, weights.layers, strict=True)
        writers, own_spec = [layers[index] for index in sources], tuned_spec(config, spec)
        unshared = [
            replace(layer, spec=own, mixer=writer.mixer)
            for layer, own, writer in zip(weights.layers, own_spec.layers, writers, strict=True)
        ]
        transient = TransientSize(pages, 1 + BATCH, backend.prefill_rows)
        decoder = Decoder(own_spec, replace(weights, layers=unshared), backend, pages, transient=transient)
        super().__init__(
            load_flex_model(source, target, decoder, quantize=draft_quantization(backend)), spec.vocab_size
        )

        def write(ops: Ops[Value]) -> list[Value]:
            runner, states = LayerRunner(ops), ops.input_embeds(config.layers * spec.hidden_size)
            for index, layer in enumerate(writers):
                runner.attend(layer, index, ops.columns(states, index * spec.hidden_size, spec.hidden_size))
            return []

        self._write = decoder.cache.compile(write)

    def absorb(self, verified: Verified) -> None:
        xp, rows = self.backend.arrays, verified.rows
        first_rows = xp.concat([xp.full((1,), 0), rows.outputs[:-1] + 1])
        lengths = rows.positions[first_rows], rows.prefixes[rows.outputs]
        self._write(rows._replace(states=xp.concat([self._pairs(each, verified.seats) for each in lengths], 1)))

    def fill(self, growth: Growth, blocks: Blocks) -> Filled:
        sequences = growth.sequences
        growth.sequences = sequences._replace(states=self._pairs(sequences.lengths - 1, sequences.seats))
        return super().fill(growth, blocks)

    def _pairs(self, lengths: Array, seats: Array) -> Array:
        """Returns one pair of `RowArrays.states` for each sequence."""
        return self.backend.arrays.concat([lengths[:, None, None], seats[:, None, None]], 2)
