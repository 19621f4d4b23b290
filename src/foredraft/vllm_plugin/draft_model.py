"""Runs the engine's small-model drafters inside the drafter's process, and turns their drafts into greedy chains.

vLLM verifies only chains, and takes no draft probabilities from a plugin.

A drafter with another tokenizer reads the prompt as plain text, since vLLM gives it no messages, and its drafts can be
shorter than planned. A target's tokenizer that foredraft cannot read is taken to be the drafter's, with a warning.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from foredraft.cache.pages import PagePool
from foredraft.cache.table import PageTable
from foredraft.drafters.base import Context
from foredraft.drafters.draft import PATH_PROB, Draft
from foredraft.drafters.grow.drafter import Batch
from foredraft.drafters.grow.sequences import Sequences
from foredraft.drafters.small.drafter import TreeDrafter
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.drafters.small.translating.drafter import TranslatingDrafter
from foredraft.drafters.small.translating.runner import TranscriptRunner
from foredraft.drafters.small.translating.translator import Translator
from foredraft.engine.budget import StepBudget
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import HOST
from foredraft.ops.row_arrays import table_width, widened
from foredraft.params import SamplingParams
from foredraft.sampling.sampler import Sampler

MAX_PENDING_TOKENS = 32
"""A sequence with more tokens left to prefill gets no draft, so a long prompt cannot delay other drafts."""

_WARM_UP_TOKEN = 100  # The first ids are often special tokens, which have no text to translate.


class DraftModel(ABC):
    """A drafter and the sequences that it drafts for, which are identified by number.

    This does for the drafter what the engine's scheduler does: it reserves KV cache pages and prefills in chunks.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.backend = decoder.backend
        # A job waits for the chunk that is under way. A GPU computes a large one in the time of a few small ones.
        self._chunk_tokens = decoder.cache.prefill_rows if self.backend.accelerated else MAX_PENDING_TOKENS
        self._contexts: dict[int, Context] = {}
        self._greedy = Sampler(
            SamplingParams(temperature=0), (), seed=0, index=0, stop_tokens=(), grammar=None, backend=decoder.backend
        )

    def open(self, number: int, *, shared: bool) -> None:
        """Starts an empty sequence. Those that are `shared` reuse one another's prefixes."""
        self._contexts[number] = Context([], PageTable(), self._greedy, reuses_prefix=shared, seat=1 + number)

    def extend(self, number: int, tokens: Sequence[int]) -> None:
        """Appends committed tokens. vLLM's placeholders have negative ids, and are read as token 0."""
        self._contexts[number].tokens += (max(token, 0) for token in tokens)

    def close(self, number: int) -> None:
        self._release(self._contexts.pop(number))

    def prefill_chunk(self) -> bool:
        """Prefills one chunk of the oldest sequences that are too far behind to draft. Returns False if none is."""
        counts, room = {}, self._chunk_tokens
        for context in self._contexts.values():
            if room and self._pending(context) > MAX_PENDING_TOKENS and self._reserve(context, 0):
                counts[context] = min(room, self._pending(context))
                room -= counts[context]
        if counts:
            self._prefill(counts)
        return bool(counts)

    def draft(self, lengths: Mapping[int, int]) -> dict[int, list[int]]:
        """Returns a greedy draft of up to the given length for each sequence that can have one, by sequence number."""
        ready = {
            number: length
            for number, length in lengths.items()
            if self._reserve(self._contexts[number], length)
            and self._pending(self._contexts[number]) <= MAX_PENDING_TOKENS
        }
        chains = self._chains({self._contexts[number]: length for number, length in ready.items()}) if ready else []
        return {number: chain for number, chain in zip(ready, chains, strict=True) if chain}

    def warm_up(self, max_sequences: int, length: int) -> None:
        """Runs made-up prompts and each size of batch, so that a GPU compiles its kernels before jobs have deadlines.

        No sequence may be open.
        """
        prompts = [(1, 1 + (self._chunk_tokens >> halvings)) for halvings in range(5)]
        sizes = sorted({self.backend.padded(1 + count) for count in range(max_sequences)})
        for count, tokens in [*prompts, *((size, 1 + length) for size in sizes)]:
            for number in range(count):
                self.open(number, shared=False)
                self.extend(number, [_WARM_UP_TOKEN] * tokens)
            while self.prefill_chunk():
                pass
            self.draft(dict.fromkeys(range(count), length))
            for number in range(count):
                self.close(number)

    @abstractmethod
    def _chains(self, lengths: Mapping[Context, int]) -> list[list[int]]:
        """Drafts up to these lengths, whatever that costs, since the plugin's own planner has chosen them."""

    @abstractmethod
    def _reserve(self, context: Context, draft_tokens: int) -> bool:
        """Allocates KV cache pages for the sequence and this many more tokens. Returns False if they do not fit."""

    @abstractmethod
    def _pending(self, context: Context) -> int:
        """How many of the sequence's tokens are not yet in the KV cache."""

    @abstractmethod
    def _prefill(self, counts: Mapping[Context, int]) -> None:
        """Computes up to so many of each sequence's pending tokens, and returns when the device has finished."""

    @abstractmethod
    def _release(self, context: Context) -> None:
        """Frees the sequence's pages."""


class SameTokenizerModel(DraftModel):
    """A draft model with the target's tokenizer. A sequence that outgrows its context or KV cache gets no drafts."""

    def __init__(self, decoder: Decoder, pool: PagePool, target_vocabulary: int) -> None:
        self._runner, self._pool = DraftModelRunner(decoder, target_vocabulary), pool
        self._drafter = TreeDrafter(self._runner)
        super().__init__(decoder)
        self._padding = Context([0], PageTable(pages=[0]), self._greedy, seat=0)

    def _chains(self, lengths: Mapping[Context, int]) -> list[list[int]]:
        """One launch grows the chains of the whole batch, and reading them is the only wait."""
        contexts, depth, size = list(lengths), max(lengths.values()), self.backend.padded(len(lengths))
        padding = size - len(contexts)
        sequences = Sequences.of([*contexts, *[self._padding] * padding], depth)
        sequences = sequences._replace(
            max_depths=np.array([*lengths.values(), *[0] * padding]),
            tables=widened(HOST, sequences.tables, table_width(self.backend.arrays, sequences.tables.shape[1]), 0),
        )
        grown = self._drafter.grow(Batch(contexts, size, contexts, depth, depth), sequences, {}, StepBudget())
        assert grown, "Drafting is free, so it always pays."
        for context in contexts:
            self._publish(context)
        tree = grown.tree.read()
        paths = tree.path_tokens(HOST, np.arange(len(contexts)), tree.depths[: len(contexts)].argmax(1))
        return [[token for token in path if token >= 0] for path in paths.tolist()]

    def _reserve(self, context: Context, draft_tokens: int) -> bool:
        slots = len(context.tokens) + draft_tokens
        if slots > self._runner.context_limit:
            return False
        if context.reuses_prefix and not context.table.pages:
            context.table = self._pool.open(context.tokens)
        return self._pool.grow(context.table, slots)

    def _pending(self, context: Context) -> int:
        return len(context.tokens) - context.table.num_draft_computed_tokens

    def _prefill(self, counts: Mapping[Context, int]) -> None:
        ends = {each: each.table.num_draft_computed_tokens + count for each, count in counts.items()}
        self._runner.catch_up({each: min(end, len(each.tokens) - 1) for each, end in ends.items()})
        for context in counts:
            self._publish(context)
        xp = self.backend.arrays
        xp.read(xp.arange(1))  # Without a wait, a GPU would queue every prompt ahead of the next job.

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
        self._drafter = TranslatingDrafter(self._runner, translator, target_vocabulary, width=1, lookup=None)
        self._transcript = self._drafter.transcript
        super().__init__(decoder)

    def _chains(self, lengths: Mapping[Context, int]) -> list[list[int]]:
        """Translation works on the host, so it waits for each pass. It can also add side branches."""
        drafts = {context: Draft(max_depth=length, max_rows=2 * length) for context, length in lengths.items()}
        self._drafter.propose(drafts, StepBudget())
        return list(map(_likeliest_path, drafts.values()))

    def _reserve(self, context: Context, draft_tokens: int) -> bool:
        """Only free pages are taken. Left to itself, the runner would take those of a sequence that is running."""
        transcript = self._transcript(context)
        return self._runner.pool.grow(transcript.table, len(transcript.tokens) + draft_tokens)

    def _pending(self, context: Context) -> int:
        transcript = self._transcript(context)
        return len(transcript.tokens) - transcript.table.num_computed_tokens

    def _prefill(self, counts: Mapping[Context, int]) -> None:
        for context, count in counts.items():
            transcript = self._transcript(context)
            self._runner.prefill(transcript, min(transcript.table.num_computed_tokens + count, len(transcript.tokens)))

    def _release(self, context: Context) -> None:
        self._runner.release(self._transcript(context))


def _likeliest_path(draft: Draft) -> list[int]:
    node = draft.root
    while node.children:
        node = max(node.children.values(), key=PATH_PROB)
    return list(node.path)
