"""The command `python -m foredraft.train.ablation`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from foredraft.data.prompts import read_prompts, sample_prompts
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.dflash.kind import DFlashKind
from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.methods import METHODS, FlexDraftSettings
from foredraft.models.source import ModelSource
from foredraft.runtime.pairing import choose_drafter
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.ablation import d2sd, flexdraft
from foredraft.train.ablation.replies import CountsBySample, Replies, print_totals


def compare(
    model: Annotated[str, typer.Option("--model", "-m", help="The target: a hub name or a folder.")],
    prompts: Annotated[Path, typer.Option(help="Only first turns are answered.")],
    draft: Annotated[str | None, typer.Option(help="The method's drafter. Default: the bundled one.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="A sample of this many prompts, across categories.")] = 200,
    max_tokens: Annotated[int, typer.Option(min=2)] = 192,
    temperature: Annotated[float, typer.Option(min=0)] = 0.0,
    rows: Annotated[list[int] | None, typer.Option(help="Compare ablations at N draft tokens. Repeatable.")] = None,
    method: Annotated[str, typer.Option(help="d2sd or flexdraft.")] = "d2sd",
    rival: Annotated[list[str] | None, typer.Option(help="Another drafter, to run as a chain. Repeatable.")] = None,
) -> None:
    """Generate the target's replies once, and replay those that do not loop to each drafter."""
    if method not in ("d2sd", "flexdraft"):
        raise ForedraftError(f"There are no ablations of {method!r}; use d2sd or flexdraft.")
    chosen, target = sample_prompts(read_prompts(prompts), limit, 0), ModelSource(model)
    tokenizer = Tokenizer(target.vocabulary, target.name)

    def trained(name: str | None, method: str) -> list[BlockSource | FlexSource]:
        source = choose_drafter(Target(target), name, METHODS[method])
        if isinstance(source, DFlashKind):
            return [*source.checkpoints(METHODS[method])]
        if not isinstance(source, FlexSource):
            raise ForedraftError(f"{name} is a whole model; give a drafter that `foredraft train` made.")
        return [source]

    def layers_read(source: BlockSource | FlexSource) -> Sequence[int]:
        if isinstance(source, FlexSource):
            return source.config.input_layers(target.config)
        return source.config.aux_hidden_layers

    sources, rivals = trained(draft, method), [trained(name, "tree")[0] for name in rival or ()]
    aux_hidden_layers = sorted({layer for source in (*sources, *rivals) for layer in layers_read(source)})
    replies = Replies(
        target, tokenizer, chosen, aux_hidden_layers=aux_hidden_layers, max_tokens=max_tokens, temperature=temperature
    )
    match sources:
        case [BlockSource() as first, BlockSource() as second]:
            d2sd.report(replies, first, second, rows or ())
        case [BlockSource() as only]:
            d2sd.report(replies, only, only, rows or ())
        case [FlexSource() as source]:
            flexdraft.report(replies, source, rows or ())
    if rivals:
        print_totals("Rival", {f"{source.name!r}"[1:-1]: _chain(replies, source) for source in rivals})


def _chain(replies: Replies, source: BlockSource | FlexSource) -> CountsBySample:
    if isinstance(source, FlexSource):
        return flexdraft.play(replies, source, FlexDraftSettings())
    return d2sd.play_chain(replies, source)


if __name__ == "__main__":
    try:
        typer.run(compare)
    except ForedraftError as error:
        sys.exit(f"error: {error}")
