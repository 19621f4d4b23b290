"""An auxiliary loss that tells a new drafter's attention heads where to look.

All mask tokens are alike, so a new drafter knows nothing until its heads have found the anchor, the end of the context,
and earlier text that is being repeated. With the token loss alone, that takes a large part of a short run.
"""

from collections.abc import Sequence

import torch

from foredraft.train.data.packing import Batch
from foredraft.train.recipes.attention import Heads, attention_weights

# Each head is assigned one letter, and the pattern repeats if there are more heads. The head should attend to:
#   a     the anchor
#   l     the last token of the context
#   1, 2  the position one or two before its own
#   c     earlier occurrences of the correct token that follow the same token as it does here
#   .     anything
_FIRST_LAYER = "al1al2alala."
_LATER_LAYERS = "caclc.cacla."
_BLOCKS_PER_LANE = 16  # A fused kernel does not give its weights, so they are computed again for so many blocks.


def attention_prior_loss(layers: Sequence[Heads], batch: Batch) -> torch.Tensor:
    """Returns the mean over heads and rows of -log(the attention weight on the head's assigned keys)."""
    blocks = batch.anchors.shape[1]
    some = torch.linspace(0, blocks - 1, min(blocks, _BLOCKS_PER_LANE), device=batch.anchors.device).long()
    keys, losses, counts = _assigned_keys(batch, some, layers[0].queries.shape[3]), [], []
    for layer, heads in enumerate(layers):
        queries, own_keys, seen = heads.queries[:, :, some], heads.own_keys[:, :, some], heads.seen[:, some]
        weights = attention_weights(heads._replace(queries=queries, own_keys=own_keys, seen=seen))
        weights, pattern = weights.movedim(4, 2).flatten(1, 2), _LATER_LAYERS if layer else _FIRST_LAYER
        wanted = torch.stack([keys[pattern[head % len(pattern)]] for head in range(weights.shape[1])], 1)
        counted = wanted.any(-1)
        losses.append(-(((weights * wanted).sum(-1).float() + 1e-9).log() * counted).sum())
        counts.append(counted.sum())
    return torch.stack(losses).sum() / torch.stack(counts).sum()


def _assigned_keys(batch: Batch, some: torch.Tensor, size: int) -> dict[str, torch.Tensor]:
    """Returns, for each letter, a boolean mask [lanes, some blocks, size, length + size] of such a head's keys."""
    starts, anchors, ends = (each[:, some, None, None] for each in (batch.starts, batch.anchors, batch.ends))
    context, slots = (torch.arange(count, device=anchors.device) for count in (batch.tokens.shape[1], size))
    own, seen = anchors + slots[:, None], (starts <= context) & (context < anchors)
    places = torch.cat([context.where(seen, -size), anchors + slots], -1).expand(-1, -1, size, -1)

    pairs = batch.tokens.roll(1, 1) << 32 | batch.tokens  # Each token, with the one before it.
    correct = pairs.gather(1, own.clamp(max=len(context) - 1).flatten(1)).view_as(own)
    repeated = (pairs[:, None, None] == correct) & seen & (context > starts) & (own > anchors) & (own < ends)
    masks = {
        "a": places == anchors,
        "l": places == anchors - 1,
        "1": places == own - 1,
        "2": places == own - 2,
        "c": torch.nn.functional.pad(repeated, (0, size)),
        ".": torch.zeros_like(places, dtype=torch.bool),
    }
    return {letter: mask & (places >= 0) & (anchors < ends) for letter, mask in masks.items()}
