"""Finds a drafter's files, and tells which kind of drafter they hold."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from foredraft.checkpoints.files import CONFIG, is_flex_drafter, is_trained_drafter
from foredraft.drafters.dflash.source import BlockSource
from foredraft.drafters.flexdraft.source import FlexSource
from foredraft.errors import ForedraftError
from foredraft.models.config import ModelConfig
from foredraft.models.source import ModelFiles, ModelSource

BUNDLED = Path(__file__).parent.parent / "bundled"

Source = ModelSource | BlockSource | FlexSource
_Trained = TypeVar("_Trained", BlockSource, FlexSource)


def open_drafter(name: str | os.PathLike[str]) -> Source:
    files = ModelFiles(name)
    if is_flex_drafter(files.json):
        return FlexSource(files)
    return BlockSource(files) if is_trained_drafter(files.json) else ModelSource(files)


def parameter_count(source: Source, target: ModelConfig) -> int:
    return source.parameter_count(target) if isinstance(source, FlexSource) else source.parameter_count


def find_bundled(kind: type[_Trained], target: ModelSource, tokenizer: Callable[[], str]) -> _Trained | None:
    """The drafter in the package that was made for a model of this shape and tokenizer."""
    for path in sorted(BUNDLED.glob(f"*/{CONFIG}")):
        source = open_drafter(path.parent)
        # The width spares most models the tokenizer's hash.
        if not isinstance(source, kind) or source.config.hidden_size != target.config.hidden_size:
            continue
        try:
            source.check_shape(target, tokenizer())
        except ForedraftError:
            continue
        source.name = f"bundled {path.parent.name}"
        return source
    return None
