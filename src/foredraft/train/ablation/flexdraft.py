"""FlexDraft's ablations: how selective verification and sibling tokens trade verified rows for accepted tokens."""

from collections.abc import Sequence

from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.methods import FlexDraftSettings
from foredraft.train.ablation.replies import CountsBySample, Replies, print_totals
from foredraft.train.recipes.flexdraft_replay import replaying_drafter
from foredraft.train.replay import papers_form

_THRESHOLDS = (0.01, 0.1)  # The paper's authors use the first.
_WIDTH, _ROWS = 4, 5


def play(replies: Replies, source: FlexSource, settings: FlexDraftSettings) -> CountsBySample:
    method = papers_form(settings, source.config.block_size)
    drafter = replaying_drafter(source, replies.target, method, replies.backend, replies.pages)
    return replies.play(drafter, method, source.config.input_layers(replies.target.config))


def report(replies: Replies, source: FlexSource, rows: Sequence[int]) -> None:
    chain, tree = (play(replies, source, s) for s in (FlexDraftSettings(), FlexDraftSettings(rows=_ROWS, width=_WIDTH)))
    replies.print_categories(("Chain", f"Tree of {_ROWS}"), (chain, tree))
    if rows:
        variants = {f"Chain, threshold {each}": FlexDraftSettings(threshold=each) for each in _THRESHOLDS}
        variants |= {f"Tree of {count}": FlexDraftSettings(rows=count, width=_WIDTH) for count in rows}
        print_totals("Draft", {"Chain": chain} | {name: play(replies, source, s) for name, s in variants.items()})
