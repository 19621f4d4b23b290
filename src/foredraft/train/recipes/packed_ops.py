"""The operations of a model on a packed batch. There is no KV cache, and many blocks attend to each context at once."""

from collections.abc import Sequence

import torch

from foredraft.models.spec import ModelSpec
from foredraft.ops.protocol import AttentionOptions
from foredraft.ops.reference.ops import Pointwise, TorchOps
from foredraft.train.data.packing import Batch
from foredraft.train.recipes.attention import Heads, attend


class ContextOps(TorchOps):
    """Runs every place of the lanes, and keeps each layer's keys and values in `written`."""

    def __init__(self, config: ModelSpec, batch: Batch, input_embeds: torch.Tensor, pointwise: Pointwise) -> None:
        """`input_embeds` is [lanes, length, width]."""
        positions = batch.positions.flatten()
        super().__init__(config.cache, positions, positions, positions, input_embeds.flatten(0, 1), pointwise)
        self.batch = batch
        self.written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.written[layer] = keys, values


class BlockOps(TorchOps):
    """Runs the blocks in `tokens` [lanes * anchors, size]. All rows but the first of each block ask for logits."""

    def __init__(self, config: ModelSpec, context: ContextOps, tokens: torch.Tensor) -> None:
        batch, slots = context.batch, torch.arange(tokens.shape[1], device=tokens.device)
        positions = ((batch.anchors - batch.starts)[..., None] + slots).flatten()
        super().__init__(config.cache, tokens.flatten(), positions, positions, None, context.pointwise)
        self._context = context
        self._shape = *batch.anchors.shape, len(slots)
        places = torch.arange(batch.tokens.shape[1], device=tokens.device)
        self._seen = ((batch.starts[..., None] <= places) & (places < batch.anchors[..., None]))[:, :, None]
        self.heads: list[Heads] = []
        """What each layer has attended with."""

    def gather_output_rows(self, x: torch.Tensor) -> torch.Tensor:
        return torch.unflatten(x, 0, (-1, self._shape[2]))[:, 1:].flatten(0, 1)

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._own = keys, values

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        keys, values = (_by_head(x, self._context.batch.tokens.shape) for x in self._context.written[layer])
        queries, own_keys, own_values = (_by_head(x, self._shape) for x in (queries * scale, *self._own))
        self.heads.append(Heads(queries, keys, values, own_keys, own_values, self._seen))
        return attend(self.heads[-1], self.pointwise).movedim(1, 3).flatten(0, 2).flatten(1)


def _by_head(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Converts [rows, kv heads, ...] to [lanes, kv heads, *shape[1:], ...], where `shape` splits the rows."""
    return torch.unflatten(x, 0, shape).movedim(len(shape), 1).contiguous()
