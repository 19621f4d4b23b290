"""Measures a drafter's tokens per step without running the target.

The target's reply does not depend on the drafter. A recorded reply and its hidden states can therefore be replayed to
any drafter, step by step, as the engine would present them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, islice

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable, pages_for
from foredraft.drafters.base import Context, Drafter, VerifiedTokens
from foredraft.drafters.draft import Draft
from foredraft.engine.budget import StepBudget
from foredraft.methods import Method, MethodSettings, choose_method
from foredraft.ops.protocol import Backend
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
    """Returns the first of the replies, as many as a drafter of so many weights is measured on in about a minute."""
    tokens = accumulate(entry.reply_length for entry in held_out)
    return list(held_out[: max(_FEWEST_REPLIES, sum(each * parameters <= _MOST_WORK for each in tokens))])


def papers_form(method: str | MethodSettings, block_size: int) -> Method:
    """Returns the method as its paper runs it: every draft fills the block, whatever that costs."""
    return choose_method(method, draft_tokens=block_size - 1, acceptance="match", overlap=False)


def pages_needed(longest: int) -> int:
    """Returns how many KV cache pages the drafter needs to replay samples of up to `longest` tokens."""
    return BATCH * pages_for(longest + _SCRATCH_SLOTS)


def replay(
    drafter: Drafter, method: Method, samples: Iterable[Sample], backend: Backend, pages: int, temperature: float = 0
) -> dict[int, StepCounts]:
    """Replays the samples to the drafter, `BATCH` at a time, and returns the counts by sample number.

    The samples must hold the hidden states of exactly the layers that the drafter reads.
    """
    pool, budget, waiting = PagePool(pages), StepBudget(), iter(samples)
    active: dict[Context, Sample] = {}
    counts: dict[int, StepCounts] = {}

    def commit(context: Context, tokens: list[int]) -> VerifiedTokens:
        start, end = len(context.tokens) - 1, len(context.tokens) + len(tokens) - 1
        context.tokens += tokens
        return VerifiedTokens(context, context.table.pages, start, active[context].states[start:end].float().numpy())

    while True:
        all_verified = []
        for sample in islice(waiting, BATCH - len(active)):
            first, *rest = sample.tokens[: sample.reply_start + 1].tolist()
            sampler = sampler_for(sample.number, [first, *rest[:-1]], temperature, backend)
            context = Context([first], PageTable(), sampler)
            context.sampler.advance(rest[-1])
            pool.grow(context.table, len(sample.tokens) + _SCRATCH_SLOTS)
            active[context], counts[sample.number] = sample, StepCounts()
            all_verified.append(commit(context, rest))
        if not active:
            return counts
        if all_verified:
            drafter.observe(all_verified)

        left = {context: sample.tokens[len(context.tokens) :].tolist() for context, sample in active.items()}
        drafts = {context: Draft(method.max_depth, method.max_rows) for context in active if left[context]}
        if drafts:
            drafter.propose(drafts, budget)
        all_verified = []
        for context, draft in drafts.items():
            verified = {draft.root, *draft.best()}
            tokens = [token for node, token in draft.follow(left[context]) if node in verified]
            drafter.learn(draft, tokens)
            counts[active[context].number] += StepCounts(len(tokens), 1, len(verified) - 1)
            for token in tokens:
                context.sampler.advance(token)
            all_verified.append(commit(context, tokens))
        if all_verified:
            drafter.observe(all_verified)
        for context in [context for context, sample in active.items() if len(context.tokens) == len(sample.tokens)]:
            pool.shrink(context.table, 0)
            del active[context]
