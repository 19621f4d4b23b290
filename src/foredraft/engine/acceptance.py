"""Applies an acceptance rule to the verified nodes of one draft."""

from collections.abc import Iterator, Sequence

from foredraft.accept.match import match
from foredraft.accept.rejection import rejection
from foredraft.drafters.draft import Node
from foredraft.ops.logits import Logits
from foredraft.sampling.sampler import Sampler


def accepted_tokens(sampler: Sampler, draft_nodes: Sequence[Node], logits: Logits) -> Iterator[tuple[int, int | None]]:
    """Yield each accepted token with its node's number, and then the target's own token with None.

    Node 0 is the last committed token and node i is `draft_nodes[i - 1]`. `logits[i]` is the target's after node i.
    Rejection sampling is used if the nodes carry the distributions that they were sampled from, and otherwise match.
    """

    def draw(node: int) -> int:
        return sampler.draw(logits[node])

    if sampled := [(node.path[-1], node.probs) for node in draft_nodes if node.probs is not None]:
        return rejection(sampled, lambda node: sampler.probabilities(logits[node]), sampler.uniform, draw)
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(draft_nodes, 1)}
    children: list[dict[int, int]] = [{} for _ in range(1 + len(draft_nodes))]
    for node in draft_nodes:
        children[numbers.get(node.parent, 0)][node.path[-1]] = numbers[node]
    return match(children, draw)
