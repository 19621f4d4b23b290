"""Attention for training a drafter. There is no KV cache, and many blocks attend to each context at once."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.models.spec import ModelSpec
from foredraft.ops.protocol import AttentionOptions
from foredraft.ops.reference.ops import Pointwise, TorchOps
from foredraft.train.data.batches import AnchoredSample

_FAR_SHARE, _FARTHEST = 0.3, 6000
_FUSING_DEVICES = ("cuda",)

Attention = list[list[torch.Tensor]]
"""Attention weights by layer and then by sample, each [heads, blocks * block size, context + block size]."""


def context_positions(batch: Sequence[AnchoredSample], far: bool) -> list[torch.Tensor]:
    """Returns the RoPE positions of each sample's context, which is every token before its last anchor.

    With `far`, in 30% of the samples the start of the prompt is moved up to 6,000 positions back. That prepares the
    drafter for contexts longer than any in the corpus.
    """
    contexts = [torch.arange(int(item.anchors[-1])) for item in batch]
    for positions, item in zip(contexts, batch, strict=True):
        if far and torch.rand(()) < _FAR_SHARE:
            positions[: int(torch.randint(item.sample.reply_start, ()))] -= int(_FARTHEST * torch.rand(()) ** 2)
    return contexts


class ContextOps(TorchOps):
    """Runs the contexts of several samples, and keeps each layer's keys and values in `written`."""

    def __init__(
        self, config: ModelSpec, texts: Sequence[torch.Tensor], input_embeds: torch.Tensor, pointwise: Pointwise
    ) -> None:
        """`texts` holds each context's positions, and `input_embeds` has one row for each of those positions."""
        positions = torch.cat(list(texts)).to(input_embeds.device)
        super().__init__(config.cache, positions, positions, positions, input_embeds, pointwise)
        self.lengths = [len(text) for text in texts]
        self.written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.written[layer] = keys, values


class BlockOps(TorchOps):
    """Runs the blocks in `tokens` [blocks, size]. A block attends to itself and to its context before its anchor."""

    def __init__(
        self,
        config: ModelSpec,
        context: ContextOps,
        anchors: Sequence[torch.Tensor],
        tokens: torch.Tensor,
        outputs: torch.Tensor,
        *,
        keeps_weights: bool = False,
    ) -> None:
        size, device = tokens.shape[1], tokens.device
        positions = (torch.cat(list(anchors))[:, None] + torch.arange(size)).flatten().to(device)
        super().__init__(config.cache, tokens.flatten(), positions, outputs, None, context.pointwise)
        self._context = context
        self._size = size
        self.weights: Attention = []
        self._fused = device.type in _FUSING_DEVICES and not keeps_weights
        self._masks = [
            torch.where(torch.arange(length) < own.repeat_interleave(size)[:, None], 0, -torch.inf).to(device)
            for own, length in zip(anchors, context.lengths, strict=True)
        ]

    def _write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._own = keys, values

    def _attend(self, layer: int, queries: torch.Tensor, scale: float, options: AttentionOptions) -> torch.Tensor:
        return (self._attend_fused if self._fused else self._attend_in_parts)(layer, queries, scale)

    def _attend_fused(self, layer: int, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """Calls PyTorch's fused attention once for each sample. It does not expose the attention weights."""
        counts, group, attended = [len(mask) for mask in self._masks], queries.shape[2], []
        contexts = zip(*(part.split(self._context.lengths) for part in self._context.written[layer]), strict=True)
        blocks = zip(*(part.split(counts) for part in self._own), strict=True)
        for query, context, own, mask in zip(queries.split(counts), contexts, blocks, self._masks, strict=True):
            keys, values = (torch.cat(pair).repeat_interleave(group, 1) for pair in zip(context, own, strict=True))
            block = torch.arange(len(mask), device=mask.device) // self._size
            query, keys, values = (each.transpose(0, 1)[None] for each in (query.flatten(1, 2), keys, values))
            seen = torch.cat([mask == 0, block[:, None] == block], 1)
            heads = functional.scaled_dot_product_attention(query, keys, values, seen, scale=scale)
            attended.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(attended)

    def _attend_in_parts(self, layer: int, queries: torch.Tensor, scale: float) -> torch.Tensor:
        """Takes one softmax over the scores against the context and those within the block, and keeps the weights."""
        dtype, group, counts = self.pointwise.dtype, queries.shape[2], [len(mask) for mask in self._masks]

        def by_head(x: torch.Tensor) -> torch.Tensor:
            return x.transpose(0, 1)[:, None].expand(-1, group, -1, -1).flatten(0, 1).contiguous()

        def by_block(x: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(x, 1, (-1, self._size))

        queries = (queries * scale).flatten(1, 2).transpose(0, 1).contiguous()
        own_keys, own_values = (by_block(by_head(part)) for part in self._own)
        keys, values = (by_head(part).split(self._context.lengths, 1) for part in self._context.written[layer])
        own_scores = (by_block(queries) @ own_keys.mT).flatten(1, 2)
        attended, own_weights = [], []
        self.weights.append([])
        for query, key, value, mask, own in zip(
            queries.split(counts, 1), keys, values, self._masks, own_scores.split(counts, 1), strict=True
        ):
            self.weights[layer].append(torch.cat([torch.baddbmm(mask.to(dtype), query, key.mT), own], -1).softmax(-1))
            weights, within = self.weights[layer][-1].split([key.shape[1], self._size], -1)
            attended.append(weights @ value)
            own_weights.append(within)
        heads = torch.cat(attended, 1) + (by_block(torch.cat(own_weights, 1)) @ own_values).flatten(1, 2)
        return heads.transpose(0, 1).flatten(1)
