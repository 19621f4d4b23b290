"""The operations of a model on a packed batch. There is no KV cache, and many blocks attend to each context at once."""

from collections.abc import Sequence
from typing import Any

import torch

from foredraft.models.spec import ModelSpec
from foredraft.ops.arrays import Floats
from foredraft.ops.protocol import Activation, AttentionOptions, DeltaRule
from foredraft.ops.reference.ops import Pointwise, TorchMatrix, TorchOps
from foredraft.train.data.packing import Batch
from foredraft.train.recipes.attention import Heads, attend
from foredraft.train.recipes.packed_experts import can_group, run_grouped
from foredraft.train.recipes.packed_recurrent import ConvolutionContext, DeltaContext


class ContextOps(TorchOps):
    """Runs every place of the lanes, and keeps what the blocks will read in each layer.

    No row goes on to a next layer, so the recurrent operations give empty results.
    """

    def __init__(self, config: ModelSpec, batch: Batch, input_embeds: torch.Tensor, pointwise: Pointwise) -> None:
        """`input_embeds` is [lanes, length, width]."""
        positions = batch.positions.flatten()
        super().__init__(config.cache, positions, positions, positions, input_embeds.flatten(0, 1), pointwise)
        self.batch = batch
        self.written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.convolutions: dict[int, ConvolutionContext] = {}
        self.deltas: dict[int, DeltaContext] = {}

    def short_conv(self, x: torch.Tensor, layer: int, kernel: Floats) -> torch.Tensor:
        before, _, inputs = torch.unflatten(x, 0, self.batch.tokens.shape).chunk(3, -1)
        self.convolutions[layer] = ConvolutionContext(self.batch, before * inputs, self._kernel(kernel)[:-1])
        return x[:, :0]

    def gated_delta(self, mixed: torch.Tensor, controls: torch.Tensor, layer: int, rule: DeltaRule) -> torch.Tensor:
        inputs, controls = (torch.unflatten(x, 0, self.batch.tokens.shape) for x in (mixed, controls))
        self.deltas[layer] = DeltaContext(self.batch, inputs[..., : rule.kernel.shape[1]], controls, rule)
        return mixed[:, :0]

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.written[layer] = keys, values


class BlockOps(TorchOps):
    """Runs the blocks in `tokens` [lanes * anchors, size]. All rows but the first of each block ask for logits."""

    def __init__(self, config: ModelSpec, context: ContextOps, tokens: torch.Tensor, varying: int) -> None:
        """Only the first `varying` slots have other tokens from block to block."""
        batch, slots = context.batch, torch.arange(tokens.shape[1], device=tokens.device)
        positions = ((batch.anchors - batch.starts)[..., None] + slots).flatten()
        super().__init__(config.cache, tokens.flatten(), positions, positions, None, context.pointwise)
        self._context = context
        self._shape = *batch.anchors.shape, len(slots)
        self._seen = batch.context()[:, :, None]
        self._varying = varying
        self._embedded: torch.Tensor | None = None
        self.heads: list[Heads] = []
        """What each layer has attended with."""

    def embed(self, table: TorchMatrix) -> torch.Tensor:
        self._embedded = super().embed(table)
        return self._embedded

    def linear(self, x: torch.Tensor, matrix: TorchMatrix, **options: Any) -> torch.Tensor:
        """Until the first layer has attended, all blocks have the same masks, so those are projected only once."""
        if x is not self._embedded:
            return super().linear(x, matrix, **options)
        own, masks = torch.unflatten(x, 0, (-1, self._shape[2])).tensor_split([self._varying], 1)
        y = super().linear(torch.cat([own.flatten(0, 1), masks[0]]), matrix, **options)
        of_own, of_masks = y.split([len(own) * self._varying, masks.shape[1]])
        parts = torch.unflatten(of_own, 0, own.shape[:2]), of_masks.expand(len(own), -1, -1)
        return torch.cat(parts, 1).flatten(0, 1)

    def gather_output_rows(self, x: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(x, 0, (-1, self._shape[2]))[:, 1:].flatten(0, 1)

    def short_conv(self, x: torch.Tensor, layer: int, kernel: Floats) -> torch.Tensor:
        before, after, inputs = torch.unflatten(x, 0, self._shape).chunk(3, -1)
        filtered = self._context.convolutions[layer].of_blocks(before * inputs)
        return (after * (filtered + self._kernel(kernel)[-1])).flatten(0, 2)

    def gated_delta(self, mixed: torch.Tensor, controls: torch.Tensor, layer: int, rule: DeltaRule) -> torch.Tensor:
        inputs, gates = mixed.tensor_split([rule.kernel.shape[1]], 1)
        heads = self._context.deltas[layer].of_blocks(*(torch.unflatten(x, 0, self._shape) for x in (inputs, controls)))
        return self.gate(self.rms_norm(heads.flatten(0, 2), rule.norm).flatten(1), gates, "silu")

    def _mix_experts(
        self,
        x: torch.Tensor,
        chosen: torch.Tensor,
        weights: torch.Tensor,
        gate_up: TorchMatrix,
        down: TorchMatrix,
        activation: Activation,
    ) -> torch.Tensor:
        if not can_group(x, down):
            return super()._mix_experts(x, chosen, weights, gate_up, down, activation)
        return (run_grouped(x, chosen, gate_up, down, activation, self.pointwise) * weights[..., None]).sum(1)

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._own = keys, values

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        batch, (keys, values), seen = self._context.batch, self._context.written[layer], self._seen
        values = self.pointwise.rms_norm(values, options.value_norm)  # `write_kv` has left them as they were.
        keys, values = (_by_head(x, batch.tokens.shape) for x in (keys, values))
        queries, own_keys, own_values = (_by_head(x, self._shape).contiguous() for x in (queries * scale, *self._own))
        if window := self._attention_cache(layer).window:  # It ends at the block's last row, as in the engine.
            seen = batch.context(max(0, window - self._shape[2]))[:, :, None]
            own_keys, own_values = own_keys[..., -window:, :], own_values[..., -window:, :]
        sinks = None if options.sinks is None else self._kernel(options.sinks).view(keys.shape[1], -1)
        self.heads.append(Heads(queries, keys, values, own_keys, own_values, seen, sinks))
        return attend(self.heads[-1], self.pointwise).movedim(1, 3).flatten(0, 2).flatten(1)


def _by_head(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Converts [rows, kv heads, ...] to [lanes, kv heads, *shape[1:], ...], where `shape` splits the rows."""
    return torch.unflatten(x, 0, shape).movedim(len(shape), 1)
