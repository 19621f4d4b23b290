"""Which models draft for a target under a method, and why others cannot."""

import logging
import os
from collections.abc import Callable, Sequence

from foredraft.drafters.dflash.source import BlockSource
from foredraft.drafters.flexdraft.source import FlexSource
from foredraft.drafters.kinds import Source, find_bundled, open_drafter
from foredraft.errors import ForedraftError
from foredraft.methods import Method
from foredraft.models.partners import find_partner
from foredraft.models.source import ModelSource
from foredraft.text.tokenizer import Tokenizer

ModelName = str | os.PathLike[str]


def choose_drafters(
    target: ModelSource,
    tokenizer: Tokenizer,
    draft: ModelName | None,
    method: Method,
    check_room: Callable[[Sequence[Source]], object],
) -> Sequence[Source]:
    """None, one, or D²SD's two. Their weights are downloaded once `check_room` has passed."""

    def pair(drafter: Source) -> Sequence[Source]:
        sources = _check(drafter, target, tokenizer, method)
        check_room(sources)
        for source in sources:
            if not isinstance(source, FlexSource):
                source.weights()
        if not isinstance(drafter, ModelSource):
            drafter.check_weights(target)
        return sources

    if draft is not None:
        return pair(open_drafter(draft))
    bundled: Source | None = None
    if method.block_model:
        bundled = find_bundled(BlockSource, target, lambda: tokenizer.digest)
    elif method.tuned_layers:
        bundled = find_bundled(FlexSource, target, lambda: tokenizer.digest)
    if known := bundled or (find_partner(target) if method.small_model else None):
        try:
            return pair(ModelSource(known) if isinstance(known, str) else known)
        except ForedraftError as error:
            if not method.lookup:
                raise
            name = known if isinstance(known, str) else known.name
            logging.getLogger("foredraft").warning("Drafting by lookup alone, without %s: %s", name, error)
    elif method.takes("draft") and not method.lookup:
        remedy = "name one with draft" if method.small_model else "make one with `foredraft train`"
        raise ForedraftError(f"No drafter is known for {target.name}; {remedy}, or use the lookup or auto method.")
    return []


def _check(drafter: Source, target: ModelSource, tokenizer: Tokenizer, method: Method) -> Sequence[Source]:
    if isinstance(drafter, ModelSource):
        if not method.small_model:
            raise ForedraftError(
                f"The {method.name} method needs a trained drafter, and {drafter.name} is a whole model; use the tree "
                "method, or make a drafter with `foredraft train`."
            )
        tokenizer.check_drafter(Tokenizer(drafter.vocabulary, drafter.name))
        return [drafter]
    sources: list[BlockSource | FlexSource] = [drafter]
    if isinstance(drafter, FlexSource):
        if not method.tuned_layers:
            raise ForedraftError(
                f"{drafter.name} is a FlexDraft drafter, which {method.name} cannot use; use flexdraft."
            )
    elif not method.block_model:
        raise ForedraftError(f"{drafter.name} is a block drafter, which {method.name} cannot use; use dflash or auto.")
    elif method.branches:
        sources.append(_second(drafter, method))
    for source in sources:
        source.check_shape(target, tokenizer.digest)
        size = source.config.block_size
        if not (method.adaptive or method.lookup) and method.max_depth >= size:
            raise ForedraftError(f"{source.name} was trained for blocks of {size}; lower draft_tokens to {size - 1}.")
    return sources


def _second(first: BlockSource, method: Method) -> BlockSource:
    second = first.second() if method.second is None else open_drafter(method.second)
    if not isinstance(second, BlockSource):
        found = f"{second.name} is {second.kind}" if second else f"{first.name} has none"
        raise ForedraftError(
            f"{method.name} needs a second block drafter, and {found}; use the dflash method, or make one with "
            f"`foredraft train --method {method.name} --init`."
        )
    if second.config.aux_hidden_layers != first.config.aux_hidden_layers:
        raise ForedraftError(
            f"The target_layer_ids of {second.name} differ from those of {first.name}; use drafters that were trained "
            "together."
        )
    return second
