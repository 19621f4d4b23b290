"""The target's part of a step: one pass over prompts and drafts, and then keeping what it agrees with."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from foredraft.accept.match import match
from foredraft.accept.rejection import rejection
from foredraft.drafters.draft import Node
from foredraft.engine.request import Request
from foredraft.errors import ForedraftError
from foredraft.model.decoder import Decoder
from foredraft.ops.backend import Floats, Runner
from foredraft.ops.results import OnDevice, Results
from foredraft.ops.rows import Rows


@dataclass(frozen=True)
class Verdict:
    """One request's share of a pass."""

    logits: Results
    """[1 + guesses, vocabulary], or no rows if the request was not read to its end."""
    states: Floats | None
    """At the target's taps: a row for each token read, and then one for each guess."""
    branches: Floats | None
    """If masks rode with the pass, their states: [1 + guesses, masks - 1, hidden]."""


def verify(
    run: Runner, plan: Mapping[Request, int], guesses: Mapping[Request, list[Node]], masks: Mapping[Request, int]
) -> dict[Request, Verdict]:
    """Read so many tokens of each request, and its guesses. A request in `masks` gets so many after each node."""
    late = Rows()
    rows = Rows(late=late if masks else None)
    spans = {}
    for request, count in plan.items():
        length = len(request.tokens)
        first_row, first_output, first_mask = len(rows), len(rows.outputs), len(late.outputs)
        request.add_rows(rows, count)
        slots: dict[Node | None, tuple[int, ...]] = {}
        for slot, node in enumerate(guesses.get(request, ()), length):
            slots[node] = (*slots.get(node.parent, ()), slot)
            rows.add_node(node.path[-1], length, slots[node])
            rows.want_logits()
        if size := masks.get(request):
            late.add_sequence(request.table.pages)
            for branch, path in enumerate([(), *slots.values()]):
                late.add_masks(size, length, length + len(slots) + branch * size, path)
        spans[request] = (
            slice(first_output, len(rows.outputs)),
            slice(first_row, len(rows)),
            slice(first_mask, len(late.outputs)),
        )

    logits, *rest = run(rows)
    states = list(map(np.asarray, rest))
    carried = states.pop() if masks else None
    verdicts = {}
    for request, (outputs, own, ridden) in spans.items():
        branches = None
        if carried is not None and request in masks:
            branches = carried[ridden].reshape(-1, masks[request] - 1, carried.shape[1])
        verdicts[request] = Verdict(logits[outputs], states[0][own] if states else None, branches)
        if isinstance(logits, OnDevice):
            depths = [0, *(len(node.path) for node in guesses.get(request, ()))]
            for row, depth in zip(logits[outputs], depths, strict=False):
                request.sampler.expect(row, depth)
    return verdicts


def commit(target: Decoder, request: Request, guesses: list[Node], logits: Results) -> list[int]:
    """Keep what the target agrees with, and move its keys and values into line. Returns the nodes that it kept."""
    length, depth = len(request.tokens), max((len(node.path) for node in guesses), default=0)
    try:
        kept = request.commit(_accept(request, guesses, logits), logits, len(guesses), depth)
    except ForedraftError as error:
        request.fail(error)
        return []
    target.move(request.table.pages, [length + node - 1 for node in kept], length)
    request.table.filled += len(kept)
    return kept


def _accept(request: Request, guesses: list[Node], logits: Results) -> Iterator[tuple[int, int | None]]:
    """Node 0 is the last committed token, and node i is `guesses[i - 1]`."""
    sampler = request.sampler

    def draw(node: int) -> int:
        return sampler.draw(logits[node])

    if sampled := [(node.path[-1], node.probs) for node in guesses if node.probs is not None]:
        return rejection(sampled, lambda node: sampler.probabilities(logits[node]), sampler.uniform, draw)
    numbers: dict[Node | None, int] = {node: number for number, node in enumerate(guesses, 1)}
    children: list[dict[int, int]] = [{} for _ in range(1 + len(guesses))]
    for node in guesses:
        children[numbers.get(node.parent, 0)][node.path[-1]] = numbers[node]
    return match(children, draw)
