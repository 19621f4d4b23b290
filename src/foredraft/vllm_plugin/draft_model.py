"""Runs the engine's small-model drafters inside the drafter's process, and turns their drafts into greedy chains.

vLLM verifies only chains, and takes no draft probabilities from a plugin.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.drafters.base import Context, Drafter
from foredraft.drafters.draft import PATH_PROB, Draft
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.drafters.small.sampled_chain import SampledChainDrafter
from foredraft.drafters.small.translating.drafter import TranslatingDrafter
from foredraft.drafters.small.translating.runner import TranscriptRunner
from foredraft.drafters.small.translating.translator import Translator
from foredraft.engine.budget import StepBudget
from foredraft.models.decoder import Decoder
from foredraft.params import SamplingParams
from foredraft.sampling.sampler import Sampler

MAX_PENDING_TOKENS = 32
"""A sequence with more tokens left to prefill gets no draft, so a long prompt cannot delay other drafts."""


class DraftModel(ABC):
    """A drafter and the sequences that it drafts for, which are identified by number.

    This does for the drafter what the engine's scheduler does: it reserves KV cache pages and prefills in chunks.
    """

    def __init__(self, drafter: Drafter, decoder: Decoder) -> None:
        self._drafter = drafter
        self._contexts: dict[int, Context] = {}
        self._greedy = Sampler(
            SamplingParams(temperature=0), (), seed=0, index=0, stop_tokens=(), grammar=None, backend=decoder.backend
        )

    def open(self, number: int, *, shared: bool) -> None:
        """Starts an empty sequence. Those that are `shared` reuse one another's prefixes."""
        self._contexts[number] = Context([], PageTable(), self._greedy, reuses_prefix=shared)

    def extend(self, number: int, tokens: Sequence[int]) -> None:
        """Appends committed tokens. vLLM's placeholders have negative ids, and are read as token 0."""
        self._contexts[number].tokens += (max(token, 0) for token in tokens)

    def close(self, number: int) -> None:
        self._release(self._contexts.pop(number))

    def prefill_chunk(self) -> bool:
        """Prefills one chunk of the oldest sequence that is too far behind to draft. Returns False if none is."""
        for context in self._contexts.values():
            if self._pending(context) > MAX_PENDING_TOKENS and self._reserve(context, 0):
                self._prefill(context, MAX_PENDING_TOKENS)
                return True
        return False

    def draft(self, lengths: Mapping[int, int]) -> dict[int, list[int]]:
        """Returns a greedy draft of up to the given length for each sequence that can have one, by sequence number."""
        drafts = {
            number: Draft(max_depth=length, max_rows=2 * length)  # Translation can add side branches.
            for number, length in lengths.items()
            if self._reserve(self._contexts[number], length - 1)
            and self._pending(self._contexts[number]) <= MAX_PENDING_TOKENS
        }
        if drafts:
            self._propose({self._contexts[number]: draft for number, draft in drafts.items()})
        return {number: chain for number, draft in drafts.items() if (chain := _likeliest_path(draft))}

    def _propose(self, drafts: dict[Context, Draft]) -> None:
        self._drafter.propose(drafts, StepBudget())  # The plugin's own planner has already chosen the lengths.

    @abstractmethod
    def _reserve(self, context: Context, draft_tokens: int) -> bool:
        """Allocates KV cache pages for the sequence and this many more tokens. Returns False if they do not fit."""

    @abstractmethod
    def _pending(self, context: Context) -> int:
        """How many of the sequence's tokens are not yet in the KV cache."""

    @abstractmethod
    def _prefill(self, context: Context, count: int) -> None:
        """Computes up to `count` of the pending tokens."""

    @abstractmethod
    def _release(self, context: Context) -> None:
        """Frees the sequence's pages."""


class SameTokenizerModel(DraftModel):
    """A draft model with the target's tokenizer. A sequence that outgrows its context or KV cache gets no drafts."""

    def __init__(self, decoder: Decoder, pool: PagePool, target_vocabulary: int) -> None:
        self._runner, self._pool = DraftModelRunner(decoder, target_vocabulary), pool
        super().__init__(SampledChainDrafter(self._runner), decoder)

    def _propose(self, drafts: dict[Context, Draft]) -> None:
        super()._propose(drafts)
        for context in drafts:
            self._publish(context)

    def _reserve(self, context: Context, draft_tokens: int) -> bool:
        slots = len(context.tokens) + draft_tokens
        if slots > self._runner.context_limit:
            return False
        if context.reuses_prefix and not context.table.pages:
            context.table = self._pool.open(context.tokens)
        return self._pool.grow(context.table, slots)

    def _pending(self, context: Context) -> int:
        return len(context.tokens) - context.table.num_draft_computed_tokens

    def _prefill(self, context: Context, count: int) -> None:
        self._runner.catch_up({context: min(context.table.num_draft_computed_tokens + count, len(context.tokens) - 1)})
        self._publish(context)

    def _release(self, context: Context) -> None:
        self._pool.shrink(context.table, 0)

    def _publish(self, context: Context) -> None:
        """Offers full pages for reuse. No target shares these pages, so the draft model's progress is the table's."""
        if context.reuses_prefix:
            context.table.num_computed_tokens = context.table.num_draft_computed_tokens
            self._pool.publish(context.table, context.tokens)


class OtherTokenizerModel(DraftModel):
    """A draft model with another tokenizer. Its pages and pending tokens are counted in its own tokens."""

    def __init__(self, decoder: Decoder, pages: int, target_vocabulary: int, translator: Translator) -> None:
        self._runner = TranscriptRunner(decoder, pages)
        drafter = TranslatingDrafter(self._runner, translator, target_vocabulary, width=1, lookup=None)
        self._transcript = drafter.transcript
        super().__init__(drafter, decoder)

    def _reserve(self, context: Context, draft_tokens: int) -> bool:
        """Only free pages are taken. Left to itself, the runner would take those of a sequence that is running."""
        transcript = self._transcript(context)
        return self._runner.pool.grow(transcript.table, len(transcript.tokens) + draft_tokens)

    def _pending(self, context: Context) -> int:
        transcript = self._transcript(context)
        return len(transcript.tokens) - transcript.table.num_computed_tokens

    def _prefill(self, context: Context, count: int) -> None:
        transcript = self._transcript(context)
        self._runner.prefill(transcript, min(transcript.table.num_computed_tokens + count, len(transcript.tokens)))

    def _release(self, context: Context) -> None:
        self._runner.release(self._transcript(context))


def _likeliest_path(draft: Draft) -> list[int]:
    node = draft.root
    while node.children:
        node = max(node.children.values(), key=PATH_PROB)
    return list(node.path)
