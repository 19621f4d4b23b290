"""Applies rejection sampling to the chains whose tokens come with the distributions that they were sampled from."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from foredraft.accept.rejection import rejection
from foredraft.drafters.draft import Node
from foredraft.ops.arrays import Array, Arrays
from foredraft.sampling.sampler import Sampler


class SampledChain(NamedTuple):
    sampler: Sampler
    nodes: Sequence[Node]


def redraw(xp: Arrays, chains: Mapping[int, SampledChain], logits: Array, requests: Array, drawn: Array) -> Array:
    """Replace what the target drew along each chain by the token that rejection sampling gives there.

    A draft token that is kept then matches, so it is accepted as under any other rule. `chains` is by request, and
    `requests` and `drawn` have an entry for each real row of `logits`. This reads the logits on the host.
    """
    owners, tokens = xp.read(requests), xp.read(drawn).copy()
    for request, (sampler, nodes) in chains.items():
        first, end = owners.searchsorted([request, request + 1]).tolist()
        for place, row in enumerate(xp.read(logits[first:end])):
            node, token = nodes[place] if first + place + 1 < end else None, None
            path = nodes[place - 1].path if place else ()
            if node and node.probs is not None:
                uniform = partial(sampler.uniform, ahead=place)
                token = rejection(node.path[-1], node.probs, sampler.probabilities(row, path), uniform)
            if token is None:
                token = sampler.distribution(row, path).draw()
            tokens[first + place] = token
            if not node or token != node.path[-1]:
                break
    return xp.upload(tokens)
