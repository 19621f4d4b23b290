"""Tokens per step of a block drafter, by category and in D²SD's ablations: `python -m foredraft.train.ablation`."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from foredraft.assembly import make_drafter
from foredraft.drafters.base import Drafter
from foredraft.drafters.blocks import Block, BlockFiller
from foredraft.drafters.dflash import DFlashDrafter
from foredraft.drafters.draft import Node
from foredraft.drafters.hit_rates import Form
from foredraft.drafters.judge import Judge
from foredraft.errors import ForedraftError
from foredraft.loading import Limits, Planned, end_tokens, size_cache
from foredraft.measure.prompts import read_prompts, sample_prompts
from foredraft.methods import METHODS, D2SDSettings, DFlashSettings, Method, choose_method
from foredraft.model.block import BlockModel
from foredraft.model.block_source import BlockSource
from foredraft.model.block_weights import load_block_model
from foredraft.model.source import ModelSource
from foredraft.ops.backend import Floats
from foredraft.ops.cores import usable_cores
from foredraft.ops.cpu import CpuBackend
from foredraft.pairing import choose_drafters
from foredraft.sampling.filters import softmax
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.answering import BATCH, answer
from foredraft.train.questions import Encoder, Example
from foredraft.train.replay import Tally, pages_needed, replay

_FEWEST_CHAINS, _MOST_CHAINS = 4, 32


class _Resampler(BlockFiller):
    """The paper's baseline: chains sampled from the first pass. It draws more than four if their rows fall short."""

    def __init__(self, model: BlockModel, vocabulary: int) -> None:
        super().__init__(model, vocabulary, width=1, lookup=None)
        self._judge = Judge(None, Form())
        self._random = np.random.default_rng(0)

    def grow(self, block: Block, logits: Floats, bar: float, *, rival: Node | None = None) -> list[Node]:
        chain, draft, shortlist = super().grow(block, logits, bar), block.draft, self.model.shortlist
        shares = [softmax(row, 1.0) for row in logits]
        draws = [np.searchsorted(row.cumsum(), self._random.random(_MOST_CHAINS) * 0.9999) for row in shares]
        for drawn, picks in enumerate(zip(*draws, strict=True)):
            if drawn >= _FEWEST_CHAINS and len(draft.guesses) >= draft.max_rows:
                break
            node = block.stem
            for pick, row in zip(picks, shares, strict=True):
                token = int(pick if shortlist is None else shortlist[pick])
                node = node.children.get(token) or self._judge.add(block.context, draft, node, {token: row[pick]})[0]
        return chain


def compare(
    model: Annotated[str, typer.Option("--model", "-m", help="The target: a hub name or a folder.")],
    prompts: Annotated[Path, typer.Option(help="Only first turns are answered.")],
    draft: Annotated[str | None, typer.Option(help="A d2sd drafter. Default: the bundled one.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="A sample of this many prompts, across categories.")] = 200,
    max_tokens: Annotated[int, typer.Option(min=2)] = 192,
    temperature: Annotated[float, typer.Option(min=0)] = 0.0,
    rows: Annotated[list[int] | None, typer.Option(help="Compare ablations at so many guesses. Repeatable.")] = None,
) -> None:
    """The target answers once, and each drafter is played the replies that did not fall into a loop."""
    chosen = sample_prompts(read_prompts(prompts), limit, 0)
    source, backend = ModelSource(model), CpuBackend(usable_cores())
    tokenizer, vocabulary = Tokenizer(source.folder, source.name), source.config.vocab_size
    drafters = [
        s for s in choose_drafters(source, tokenizer, draft, METHODS["d2sd"], len) if isinstance(s, BlockSource)
    ]
    planned = Planned(source, backend, int8=False)
    pages, context = size_cache([planned], Limits(max_batch=BATCH, max_context=None, cache_tokens=None))
    target = planned.decoder(pages, drafters[0].config.taps)
    encode = Encoder(tokenizer=tokenizer, max_tokens=max_tokens, max_context=context)
    questions = filter(None, (encode(number, Example(each.opening(), None)) for number, each in enumerate(chosen)))
    replies = answer(target, pages, tokenizer, end_tokens(source.config, tokenizer), questions, temperature=temperature)
    samples = sorted((sample for sample in replies if not sample.looped), key=lambda sample: sample.number)
    print(f"{len(samples)} of {len(chosen)} replies do not loop.")

    pages = pages_needed(max((len(sample.tokens) for sample in samples), default=0))
    first, second = (load_block_model(s, source, target.weights.embedding, backend, pages, int8=True) for s in drafters)

    def method(settings: DFlashSettings | D2SDSettings) -> Method:
        return choose_method(settings, draft_tokens=first.config.block_size - 1, acceptance="match", overlap=False)

    def run(settings: DFlashSettings | D2SDSettings, drafter: Drafter | Sequence[BlockModel]) -> dict[int, Tally]:
        if not isinstance(drafter, Drafter):
            drafter = make_drafter(method(settings), vocabulary, drafter)
        return replay(drafter, method(settings), samples, backend, pages, temperature)

    groups = defaultdict(list)
    for sample in samples:
        groups[chosen[sample.number].category or "other"].append(sample.number)
    both = run(DFlashSettings(), [first]), run(D2SDSettings(), [first, second])
    print("\n| Category | Replies | dflash | d2sd | Ratio |\n|---|---|---|---|---|")
    for name, numbers in (*sorted(groups.items()), ("All", list(both[0]))):
        one, two = (sum((tallies[number] for number in numbers), Tally()).tokens_per_step for tallies in both)
        print(f"| {name!r:.40} | {len(numbers)} | {one:.2f} | {two:.2f} | {two / one:.2f}x |".replace("'", ""))

    for count in rows or ():
        print(f"\n| Up to {count} guesses | Tokens a step | Guesses a step |\n|---|---|---|")
        for name, tallies in {
            "One chain": both[0],
            "Resampled chains": run(DFlashSettings(rows=count), DFlashDrafter(_Resampler(first, vocabulary))),
            "Runners-up, no second pass": run(DFlashSettings(rows=count, width=4), [first]),
            "First drafter as the second": run(D2SDSettings(rows=count), [first, first]),
            "D²SD": run(D2SDSettings(rows=count), [first, second]),
            "D²SD with runners-up": run(D2SDSettings(rows=count, width=4), [first, second]),
        }.items():
            total = sum(tallies.values(), Tally())
            print(f"| {name} | {total.tokens_per_step:.2f} | {total.drafted / max(1, total.steps):.1f} |")


if __name__ == "__main__":
    try:
        typer.run(compare)
    except ForedraftError as error:
        sys.exit(f"error: {error}")
