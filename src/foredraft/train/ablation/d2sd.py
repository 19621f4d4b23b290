"""D²SD's ablations, which compare other ways to spend the same number of verified draft tokens."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from foredraft.drafters.acceptance import RateCorrection
from foredraft.drafters.base import Drafter
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.dflash.drafter import DFlashDrafter, DFlashProposer
from foredraft.drafters.block.dflash.kind import make_drafter
from foredraft.drafters.block.dflash.model import BlockModel
from foredraft.drafters.block.dflash.weights import load_block_model
from foredraft.drafters.block.proposer import Block
from foredraft.drafters.draft import Node
from foredraft.drafters.small.translating.estimator import AcceptanceEstimator
from foredraft.methods import D2SDSettings, DFlashSettings, MethodSettings
from foredraft.ops.logits import Logits
from foredraft.sampling.filters import softmax
from foredraft.train.ablation.replies import CountsBySample, Replies, print_totals
from foredraft.train.replay import papers_form

_FEWEST_CHAINS, _MOST_CHAINS = 4, 32


class _Resampler(DFlashProposer):
    """The paper's baseline, which samples four chains from the first pass, or more if the draft still has room."""

    def __init__(self, model: BlockModel, vocabulary: int) -> None:
        super().__init__(model, vocabulary, width=1, lookup=None)
        self._estimator = AcceptanceEstimator(None, RateCorrection())
        self._random = np.random.default_rng(0)

    def grow(self, block: Block, logits: Logits, min_path_prob: float) -> list[Node]:
        chain, draft, draft_vocab = super().grow(block, logits, min_path_prob), block.draft, self.model.draft_vocab
        probs = [softmax(row, 1.0) for row in np.asarray(logits)]
        draws = [np.searchsorted(row.cumsum(), self._random.random(_MOST_CHAINS) * 0.9999) for row in probs]
        for drawn, picks in enumerate(zip(*draws, strict=True)):
            if drawn >= _FEWEST_CHAINS and len(draft.draft_nodes) >= draft.max_rows:
                break
            node = block.anchor
            for pick, row in zip(picks, probs, strict=True):
                token = int(pick if draft_vocab is None else draft_vocab[pick])
                node = (
                    node.children.get(token) or self._estimator.add(block.context, draft, node, {token: row[pick]})[0]
                )
        return chain


def play_chain(replies: Replies, source: BlockSource) -> CountsBySample:
    return _play(replies, source, DFlashSettings(), [_load(replies, source)])


def report(replies: Replies, source: BlockSource, second_source: BlockSource, rows: Sequence[int]) -> None:
    first, second, run = _load(replies, source), _load(replies, second_source), partial(_play, replies, source)
    both = run(DFlashSettings(), [first]), run(D2SDSettings(), [first, second])
    replies.print_categories(("dflash", "d2sd"), both)
    for count in rows:
        variants = {"One chain": both[0]}
        if not first.previous_token_head:  # Resampling takes each position by itself, and so would lose the head.
            resampler = DFlashDrafter(_Resampler(first, replies.target.config.vocab_size))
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
    replies: Replies, source: BlockSource, settings: MethodSettings, drafter: Drafter | Sequence[BlockModel]
) -> CountsBySample:
    method = papers_form(settings, source.config.block_size)
    if not isinstance(drafter, Drafter):
        drafter = make_drafter(method, replies.target.config.vocab_size, drafter)
    return replies.play(drafter, method, source.config.aux_hidden_layers)
