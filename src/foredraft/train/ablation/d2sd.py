"""D²SD's ablations, which compare other ways to spend the same number of verified draft tokens."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from foredraft.drafters.block.blocks import Blocks
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.dflash.kind import make_drafter
from foredraft.drafters.block.dflash.model import BlockModel
from foredraft.drafters.block.dflash.runner import DFlashRunner
from foredraft.drafters.block.dflash.weights import load_block_model
from foredraft.drafters.block.drafter import BlockDrafter
from foredraft.drafters.block.round import CLASSES
from foredraft.drafters.block.runner import Filled
from foredraft.drafters.grow.growth import Growth
from foredraft.methods import D2SDSettings, DFlashSettings, MethodSettings
from foredraft.ops.arrays import Floats
from foredraft.ops.row_arrays import padded_lists
from foredraft.ops.tree import Candidates, Frontier
from foredraft.sampling.filters import softmax
from foredraft.train.ablation.replies import CountsBySample, Replies, print_totals
from foredraft.train.replay import papers_form

_FEWEST_CHAINS, _MOST_CHAINS = 4, 32

_Trie = dict[tuple[int, ...], dict[int, float]]
"""The tokens after each path, with their probabilities."""


class _Resampler(BlockDrafter):
    """The paper's baseline, which samples four chains from the first pass, or more if the draft still has room."""

    def __init__(self, model: BlockModel, vocabulary: int) -> None:
        super().__init__(DFlashRunner(model, vocabulary), rounds=2)
        self._random = np.random.default_rng(0)

    def _grow_trees(self, growth: Growth, blocks: Blocks, filled: Filled) -> None:
        super()._grow_trees(growth, blocks, filled)
        tree, tries = growth.tree, {}
        for request, positions, chain in zip(
            blocks.requests, filled.positions, tree.first_chain(growth.xp)[blocks.requests], strict=True
        ):
            tokens = tuple(tree.tokens[request, chain[chain > 0]].tolist())
            tries[request] = self._sample(filled.values[0][positions[: len(tokens)]], tokens, growth.plan.max_rows)

        def predict(frontier: Frontier) -> Candidates:
            nodes = zip(frontier.requests, frontier.path_tokens.tolist(), frontier.depths, strict=True)
            children = [tries[request].get(tuple(path[:depth]), {}) for request, path, depth in nodes]
            tokens = padded_lists(list(map(list, children)), -1, 1)
            probs = np.zeros(tokens.shape, np.float32)
            probs[tokens >= 0] = [prob for each in children for prob in each.values()]
            return Candidates(tokens, probs, CLASSES)

        growth.grow(predict, pass_share=0, needs_slots=False)

    def _sample(self, logits: Floats, chain: tuple[int, ...], room: int) -> _Trie:
        """The nodes that sampled chains add to the first `chain`."""
        probs, vocabulary = [softmax(row, 1.0) for row in logits], self.runner.vocabulary
        draws = [np.searchsorted(row.cumsum(), self._random.random(_MOST_CHAINS) * 0.9999) for row in probs]
        trie: _Trie = {}
        for drawn, picks in enumerate(zip(*draws, strict=True)):
            if drawn >= _FEWEST_CHAINS and len(chain) + sum(map(len, trie.values())) >= room:
                break
            path = tuple(int(pick if vocabulary is None else vocabulary[pick]) for pick in picks)
            for depth, (pick, row) in enumerate(zip(picks, probs, strict=True)):
                if path[: depth + 1] != chain[: depth + 1]:
                    trie.setdefault(path[:depth], {})[path[depth]] = row[pick]
        return trie


def play_chain(replies: Replies, source: BlockSource) -> CountsBySample:
    return _play(replies, source, DFlashSettings(), [_load(replies, source)])


def report(replies: Replies, source: BlockSource, second_source: BlockSource, rows: Sequence[int]) -> None:
    first, second, run = _load(replies, source), _load(replies, second_source), partial(_play, replies, source)
    both = run(DFlashSettings(), [first]), run(D2SDSettings(), [first, second])
    replies.print_categories(("dflash", "d2sd"), both)
    for count in rows:
        variants = {"One chain": both[0]}
        if not first.previous_token_head:  # Resampling takes each position by itself, and so would lose the head.
            resampler = _Resampler(first, replies.target.config.vocab_size)
            variants["Resampled chains"] = run(DFlashSettings(rows=count), resampler)
        variants |= {
            "Siblings, no second pass": run(DFlashSettings(rows=count, width=4), [first]),
            "First drafter as the second": run(D2SDSettings(rows=count), [first, first]),
            "D²SD": run(D2SDSettings(rows=count), [first, second]),
            "D²SD with siblings": run(D2SDSettings(rows=count, width=4), [first, second]),
        }
        print_totals(f"Up to {count} draft tokens", variants)


def _load(replies: Replies, source: BlockSource) -> BlockModel:
    return load_block_model(source, replies.target, None, replies.backend, replies.pages, quantize="int8")


def _play(
    replies: Replies, source: BlockSource, settings: MethodSettings, drafter: BlockDrafter | Sequence[BlockModel]
) -> CountsBySample:
    method = papers_form(settings, source.config.block_size)
    if not isinstance(drafter, BlockDrafter):
        drafter = make_drafter(method, replies.target.config.vocab_size, drafter)
    return replies.play(drafter, method, source.config.aux_hidden_layers)
