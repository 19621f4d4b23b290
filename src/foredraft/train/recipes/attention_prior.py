"""An auxiliary loss that tells a new drafter's attention heads where to look.

All mask tokens are alike, so a new drafter knows nothing until its heads have found the anchor, the end of the context,
and earlier text that is being repeated. With the token loss alone, that takes a large part of a short run.
"""

from collections.abc import Sequence

import torch

from foredraft.train.data.batches import AnchoredSample
from foredraft.train.recipes.dense import Attention

# Each head is assigned one letter, and the pattern repeats if there are more heads. The head should attend to:
#   a     the anchor
#   l     the last token of the context
#   1, 2  the position one or two before its own
#   c     earlier occurrences of the correct token that follow the same token as it does here
#   .     anything
_FIRST_LAYER = "al1al2alala."
_LATER_LAYERS = "caclc.cacla."


def attention_prior_loss(attention: Attention, batch: Sequence[AnchoredSample], size: int) -> torch.Tensor:
    """Returns the mean over heads and rows of -log(the attention weight on the head's assigned keys)."""
    losses = []
    for index, item in enumerate(batch):
        places = _places(item, size)
        for layer, by_sample in enumerate(attention):
            weights, pattern = by_sample[index], _LATER_LAYERS if layer else _FIRST_LAYER
            wanted = torch.stack([places[pattern[head % len(pattern)]] for head in range(len(weights))])
            wanted = wanted.to(weights.device)
            losses.append(-((weights * wanted).sum(-1)[wanted.any(-1)].float() + 1e-9).log())
    return torch.cat(losses).mean()


def _places(item: AnchoredSample, size: int) -> dict[str, torch.Tensor]:
    """Returns, for each letter, a boolean mask [blocks * size, context + size] of the keys assigned to such a head."""
    tokens, length = item.sample.tokens, int(item.anchors[-1])
    anchors = item.anchors.repeat_interleave(size)[:, None]
    own = anchors + torch.arange(size).repeat(len(item.anchors))[:, None]
    context = torch.arange(length).expand(len(anchors), -1)
    keys = torch.cat([context.where(context < anchors, -size), anchors + torch.arange(size)], 1)
    label = own.clamp(max=len(tokens) - 1)
    repeated = (tokens[keys.clamp(0, len(tokens) - 1)] == tokens[label]) & (own > anchors) & (own == label)
    repeated &= (tokens[(keys - 1).clamp(0, len(tokens) - 1)] == tokens[label - 1]) & (keys > 0) & (keys < anchors)
    return {
        "a": keys == anchors,
        "l": keys == anchors - 1,
        "1": (keys == own - 1) & (keys >= 0),
        "2": (keys == own - 2) & (keys >= 0),
        "c": repeated,
        ".": torch.zeros_like(repeated),
    }
