"""The part of a step that decodes exactly: it verifies each request's last token and the best nodes of its tree."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from foredraft.drafters.grow.sequences import Sequences, Verified
from foredraft.engine.drafting import Drafts
from foredraft.engine.rejection import SampledChain, redraw
from foredraft.engine.request import Request, logprobs_at
from foredraft.engine.verify import Layout, Part, States
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import Array, Arrays
from foredraft.ops.row_arrays import RowArrays, widened
from foredraft.ops.tree import Tree
from foredraft.ops.verification import Review
from foredraft.sampling.batch import batch_sampler
from foredraft.sampling.protocol import BatchSampler, Logprobs


class Outcome(NamedTuple):
    tokens: Array
    """[requests, 1 + depth]: the accepted draft tokens and then the target's own, padded with -1."""
    accepted: Array
    """How many draft tokens were accepted. If no token could follow them, the next entry of `tokens` is -1 too."""
    drafted: Array
    """[requests, 2]: how many draft tokens were verified, and the depth of the deepest."""
    logprobs: Logprobs | None
    """With a row for each entry of `tokens`."""
    review: Review | None


class _Share(NamedTuple):
    sequences: Sequences
    sampler: BatchSampler
    trees: Array | None
    """Each request's index among the trees, or -1, if the two are not in the same order."""
    max_rows: int
    total: int
    """The rows for draft tokens."""
    reviews: bool
    wants_logprobs: bool
    sampled_chains: Mapping[int, SampledChain] | None

    def lay_out(self, target: Decoder, drafted: Tree | None) -> Layout:
        xp, ops = target.backend.arrays, target.backend.verification
        sequences = self.sequences.up_to_date(xp)
        tree = drafted and (drafted if self.trees is None else drafted.take(xp, self.trees))
        if tree:
            limits = sequences.row_limits(xp, self.max_rows)
            selection = ops.select(tree, sequences.last_tokens, limits, self.max_rows, self.total)
        else:
            selection = ops.select_roots(sequences.last_tokens)
        requests, rows = selection.requests, sequences.tree_rows(xp, selection, selection.places, selection.ancestors)

        def accept_rows(logits: Array, states: States | None) -> tuple[Outcome, Verified | None]:
            drawn = self.sampler.draw(logits, sequences.paths(xp, requests, selection.path_tokens), selection.parents)
            if self.sampled_chains:
                owners = xp.where(selection.real, requests, sequences.count)
                drawn = redraw(xp, self.sampled_chains, logits, owners, drawn)
            is_accepted, paths, tokens, accepted = ops.accept(selection, drawn)
            if tree:  # Each accepted node's keys and values move to where plain decoding would have written them.
                target.cache.move(rows, xp.where(is_accepted & (rows.slots > rows.positions), rows.positions, -1))
            if latest := sequences.latest:
                width = latest.tokens.shape[1]
                latest.tokens[sequences.seats] = widened(xp, tokens[:, :width], width, -1)
            logprobs = None
            if self.wants_logprobs:
                owners = xp.arange(sequences.count * paths.shape[1]) // paths.shape[1]
                logprobs = self.sampler.logprobs(logits, xp.maximum(paths, 0).reshape(-1), owners, tokens.reshape(-1))
            outcome = Outcome(
                tokens=tokens,
                accepted=accepted,
                drafted=selection.sizes,
                logprobs=logprobs,
                review=ops.review(tree, tokens) if tree and self.reviews else None,
            )
            if not states:
                return outcome, None
            last_rows = paths[xp.arange(sequences.count), accepted]
            return outcome, Verified(_committed(xp, rows, is_accepted, drawn, last_rows, states), sequences.seats)

        return Layout(rows, sequences.lengths + selection.sizes[:, 0], accept_rows)


def _committed(
    xp: Arrays, rows: RowArrays, accepted: Array, drawn: Array, last_rows: Array, states: States
) -> RowArrays:
    """`Verified.rows`, from the rows of the pass."""
    causal = rows._replace(
        tokens=xp.maximum(drawn, 0),
        slots=xp.where(accepted & (rows.slots >= 0), rows.positions, -1),
        prefixes=rows.positions + 1,
        ancestor_slots=rows.ancestor_slots[:, :0],
        outputs=last_rows,
        input_embeds=states.values,
    )
    if not xp.on_host or len(last_rows) == len(accepted):  # Roots are always accepted.
        return causal
    kept = accepted.nonzero()[0]
    return causal.take(kept)._replace(outputs=kept.searchsorted(last_rows), input_embeds=states.values[kept])


class Trees(Part):
    def __init__(
        self, target: Decoder, requests: Sequence[Request], sequences: Sequences, drafts: Drafts | None, total: int
    ) -> None:
        """`total` is the number of rows for draft tokens."""
        self.requests, self.size, self.drafted = requests, sequences.count, drafts.tree if drafts else None
        self.most_tokens = 1 + (drafts.depth if drafts and drafts.tree else 0)
        """The most tokens that the step can give a request."""
        self.outcome: Outcome | None = None
        self.new_tokens: dict[Request, list[int]] = {}
        samplers = [request.sampler for request in requests]
        depth = self.most_tokens - 1 + (sequences.latest.tokens.shape[1] if sequences.latest else 0)
        padding = self.size - len(requests)
        sampler = batch_sampler(samplers + samplers[-1:] * padding, target.backend, target.config.vocab_size, depth)
        trees, chains = None, {}
        if drafts and drafts.tree and drafts.requests != requests:
            numbers = {request: index for index, request in enumerate(drafts.requests)}
            trees = np.array([numbers.get(request, -1) for request in requests] + [-1] * padding)
        for index, request in enumerate(requests if drafts and drafts.on_host else ()):
            draft = drafts and drafts.on_host.get(request.context)
            if draft and draft.draft_nodes and draft.draft_nodes[0].probs is not None:
                chains[index] = SampledChain(request.sampler, draft.draft_nodes)
        self.can_capture = not (chains or sampler.reads_paths)
        max_rows, reviews = drafts.max_rows if drafts else 0, bool(drafts and drafts.grown)
        wants_logprobs = any(each.params.logprobs is not None for each in samplers)
        self._share = _Share(sequences, sampler, trees, max_rows, total, reviews, wants_logprobs, chains or None)

    def share(self) -> _Share:
        return self._share

    def spans(self) -> list[tuple[int, int]]:
        return [(len(request.tokens), len(request.tokens) + request.in_flight - 1) for request in self.requests]

    def take_off(self) -> None:
        """Note that the pass has been launched. Until it is committed, the requests need slots for its best case."""
        for request in self.requests:
            request.in_flight += self.most_tokens

    def commit(self, outcome: Outcome) -> None:
        self.outcome, width = outcome, outcome.tokens.shape[1]
        results = zip(outcome.tokens.tolist(), outcome.accepted.tolist(), outcome.drafted.tolist(), strict=True)
        for index, (request, (tokens, accepted, drafted)) in enumerate(zip(self.requests, results, strict=False)):
            request.in_flight -= self.most_tokens
            if not request.done:
                self.new_tokens[request] = tokens = tokens[: accepted + 1]
                logprobs = outcome.logprobs and logprobs_at(outcome.logprobs, request, tokens, index * width)
                request.table.num_computed_tokens += 1 + request.commit(tokens, logprobs, *drafted)
