"""Measures a drafter's tokens per step without running the target.

The target's reply does not depend on the drafter. A recorded reply and its hidden states can therefore be replayed to
any drafter, step by step, as the engine would present them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

import numpy as np
import torch

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable, pages_for
from foredraft.drafters.base import Context
from foredraft.drafters.grow.drafter import Batch, ModelDrafter
from foredraft.drafters.grow.sequences import Sequences, Verified
from foredraft.engine.budget import StepBudget
from foredraft.methods import Method, MethodSettings, choose_method
from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays, padded_lists, to_arrays
from foredraft.ops.rows import Rows
from foredraft.ops.tree import Tree
from foredraft.ops.verification import Review
from foredraft.train.data.corpus import Entry, Sample
from foredraft.train.data.generate import sampler_for

BATCH = 8
_FEWEST_REPLIES = 8
_MOST_WORK = 1.5e11  # This bounds the reply tokens of an evaluation, times the drafter's weights.
_SCRATCH_SLOTS = 1088  # KV slots beyond a sequence's end: enough for the most branches of the largest block.


@dataclass(frozen=True)
class StepCounts:
    """The tokens, verification steps and verified draft tokens of one or more replies."""

    tokens: int = 0
    """The number of tokens generated, without the first of each reply, which prefill produces."""
    steps: int = 0
    drafted: int = 0

    def __add__(self, other: "StepCounts") -> "StepCounts":
        return StepCounts(self.tokens + other.tokens, self.steps + other.steps, self.drafted + other.drafted)

    @property
    def tokens_per_step(self) -> float:
        return self.tokens / self.steps if self.steps else 1.0


def total(counts: Mapping[int, StepCounts]) -> StepCounts:
    return sum(counts.values(), StepCounts())


def affordable(held_out: Sequence[Entry], parameters: int) -> list[Entry]:
    """Returns the first of the replies, as many as a CPU measures a drafter of so many weights on in a minute."""
    tokens = accumulate(entry.reply_length for entry in held_out)
    return list(held_out[: max(_FEWEST_REPLIES, sum(each * parameters <= _MOST_WORK for each in tokens))])


def papers_form(method: str | MethodSettings, block_size: int) -> Method:
    """Returns the method as its paper runs it: every draft fills the block, whatever that costs."""
    return choose_method(method, draft_tokens=block_size - 1, acceptance="match", overlap=False)


def pages_needed(longest: int) -> int:
    """Returns how many KV cache pages the drafter needs to replay samples of up to `longest` tokens."""
    return BATCH * pages_for(longest + _SCRATCH_SLOTS)


def replay(
    drafter: ModelDrafter,
    method: Method,
    samples: Iterable[Sample],
    backend: Backend,
    pages: int,
    temperature: float = 0,
) -> dict[int, StepCounts]:
    """Replays the samples to the drafter, `BATCH` at a time, and returns the counts by sample number.

    The samples must hold the hidden states of exactly the layers that the drafter reads.
    """
    pool, waiting, free_seats = PagePool(pages), iter(samples), list(range(1, 1 + BATCH))
    active: dict[Context, Sample] = {}
    counts: dict[int, StepCounts] = {}
    drafter.open_seats(1 + BATCH)
    while True:
        prompts = {}
        for sample in islice(waiting, len(free_seats)):
            first, *rest = sample.tokens[: sample.reply_start + 1].tolist()
            sampler = sampler_for(sample.number, [first, *rest[:-1]], temperature, backend)
            context = Context([first], PageTable(), sampler, seat=free_seats.pop())
            context.sampler.advance(rest[-1])
            pool.grow(context.table, len(sample.tokens) + _SCRATCH_SLOTS)
            active[context], counts[sample.number], prompts[context] = sample, StepCounts(), rest
        if not active:
            return counts
        _commit(drafter, prompts, active)

        left = {context: sample.tokens[len(context.tokens) :].tolist() for context, sample in active.items()}
        new_tokens = {}
        for context, tokens, drafted in _step(drafter, method, {key: own for key, own in left.items() if own}):
            counts[active[context].number] += StepCounts(len(tokens), 1, drafted)
            for token in tokens:
                context.sampler.advance(token)
            new_tokens[context] = tokens
        _commit(drafter, new_tokens, active)
        for context in [context for context, sample in active.items() if len(context.tokens) == len(sample.tokens)]:
            pool.shrink(context.table, 0)
            free_seats.append(context.seat)
            del active[context]


def _step(
    drafter: ModelDrafter, method: Method, left: Mapping[Context, Sequence[int]]
) -> list[tuple[Context, list[int], int]]:
    """Drafts, and verifies against what is left of each reply. Returns the new tokens and the draft tokens' number."""
    if not (contexts := list(left)):
        return []
    backend, sequences, rows = drafter.backend, Sequences.of(contexts, method.max_depth), method.max_rows
    batch = Batch(contexts, len(contexts), contexts, method.max_depth, rows)
    grown = drafter.grow(batch, sequences, {}, StepBudget())
    assert grown, "Drafting is free, so it always pays."

    def verify(tree: Tree, sequences: Sequences, ahead: Array) -> tuple[tuple[Array, Array, Review]]:
        ops, limits = backend.verification, sequences.row_limits(backend.arrays, rows)
        selection = ops.select(tree, sequences.last_tokens, limits, rows, sequences.count * rows)
        _, _, tokens, _ = ops.accept(selection, ahead[selection.requests, selection.depths])
        return ((tokens, selection.sizes[:, 0], ops.review(tree, tokens)),)

    ahead = padded_lists([own[: 1 + method.max_depth] for own in left.values()], -1, 1 + method.max_depth)
    [outcome] = backend.launch(verify, grown.tree, sequences, ahead, capture=False)
    tokens, drafted, review = outcome.read()
    drafter.review(review, grown.order)
    return list(zip(contexts, (own[own >= 0].tolist() for own in tokens), drafted.tolist(), strict=True))


def _commit(drafter: ModelDrafter, new_tokens: Mapping[Context, list[int]], samples: Mapping[Context, Sample]) -> None:
    """Appends the tokens, and shows the drafter the recorded states of the rows that gave them."""
    rows, states = Rows(), []
    for context, tokens in new_tokens.items():
        start = len(context.tokens) - 1
        context.tokens += tokens
        rows.add_sequence(context.table.pages, tokens, start)
        rows.want_logits()
        states.append(samples[context].states[start : start + len(tokens)])
    backend = drafter.backend

    def absorb(arrays: RowArrays, seats: Array) -> tuple[()]:
        joined = torch.cat(states).to(backend.device, torch.float32)
        embeds = joined.numpy() if backend.arrays.on_host else joined
        return drafter.absorb(Verified(arrays._replace(input_embeds=embeds), seats))

    if states:
        backend.launch(absorb, to_arrays(rows), np.array([context.seat for context in new_tokens]), capture=False)
