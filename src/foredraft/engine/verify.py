"""The target's part of a step: one pass over prompts and drafts, and then keeping what it agrees with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from foredraft.accept.match import match
from foredraft.accept.rejection import rejection
from foredraft.drafters.draft import Node
from foredraft.engine.request import Request
from foredraft.errors import ForedraftError
from foredraft.models.decoder import Decoder
from foredraft.ops.logits import Logits, OnDevice
from foredraft.ops.protocol import Floats, Runner
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class RequestOutputs:
    """One request's share of a pass."""

    logits: Logits
    """[1 + guesses, vocabulary], or no rows if the request was not read to its end."""
    states: Floats | None
    """At the target's taps: a row for each token read, and then one for each guess."""
    branches: Floats | None
    """If masks rode with the pass, their states: [1 + guesses, masks - 1, hidden]."""


def verify(
    run: Runner, plan: Mapping[Request, int], draft_nodes: Mapping[Request, list[Node]], masks: Mapping[Request, int]
) -> dict[Request, RequestOutputs]:
    """Read so many tokens of each request, and its guesses. A request in `masks` gets so many after each node."""
    aux_rows = Rows()
    rows = Rows(aux_rows=aux_rows if masks else None)
    spans = {}
    for request, count in plan.items():
        length = len(request.tokens)
        first_row, first_output, first_mask = len(rows), len(rows.outputs), len(aux_rows.outputs)
        request.add_rows(rows, count)
        slots: dict[Node | None, tuple[int, ...]] = {}
        for slot, node in enumerate(draft_nodes.get(request, ()), length):
            slots[node] = (*slots.get(node.parent, ()), slot)
            rows.add_node(node.path[-1], length, slots[node])
            rows.want_logits()
        if size := masks.get(request):
            aux_rows.add_sequence(request.table.pages)
            for branch, path in enumerate([(), *slots.values()]):
                aux_rows.add_masks(size, length, length + len(slots) + branch * size, path)
        spans[request] = (
            slice(first_output, len(rows.outputs)),
            slice(first_row, len(rows)),
            slice(first_mask, len(aux_rows.outputs)),
        )

    logits, *rest = run(rows)
    states = list(map(np.asarray, rest))
    carried = states.pop() if masks else None
    verdicts = {}
    for request, (outputs, own, ridden) in spans.items():
        branches = None
        if carried is not None and request in masks:
            branches = carried[ridden].reshape(-1, masks[request] - 1, carried.shape[1])
        verdicts[request] = RequestOutputs(logits[outputs], states[0][own] if states else None, branches)
        if isinstance(logits, OnDevice):
            depths = [0, *(len(node.path) for node in draft_nodes.get(request, ()))]
            for row, depth in zip(logits[outputs], depths, strict=False):
                request.sampler.expect(row, depth)
    return verdicts


def commit(target: Decoder, request: Request, draft_nodes: list[Node], logits: Logits) -> list[int]:
    """Keep what the target agrees with, and move its keys and values into line. Returns the nodes that it kept."""
    length, depth = len(request.tokens), max((len(node.path) for node in draft_nodes), default=0)
    try:
        kept = request.commit(_accept(request, draft_nodes, logits), logits, len(draft_nodes), depth)
    except ForedraftError as error:
        request.fail(error)
        return []
    target.move(request.table.pages, [length + node - 1 for node in kept], length)
    request.table.num_computed_tokens += len(kept)
    return kept


def _accept(request: Request, draft_nodes: list[Node], logits: Logits) -> Iterator[tuple[int, int | None]]:
    """Node 0 is the last committed token, and node i is `draft_nodes[i - 1]`."""
    sampler = request.sampler

    def draw(node: int) -> int:
        return sampler.draw(logits[node])

    if sampled := [(node.path[-1], node.probs) for node in draft_nodes if node.probs is not None]:
        return rejection(sampled, lambda node: sampler.probabilities(logits[node]), sampler.uniform, draw)
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(draft_nodes, 1)}
    children: list[dict[int, int]] = [{} for _ in range(1 + len(draft_nodes))]
    for node in draft_nodes:
        children[numbers.get(node.parent, 0)][node.path[-1]] = numbers[node]
    return match(children, draw)
