"""What a method brings to a run. Gathering, the loop, resuming and reporting are shared."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from foredraft.drafters.dflash.source import BlockSource
from foredraft.drafters.flexdraft.source import FlexSource
from foredraft.drafters.kinds import find_bundled, open_drafter
from foredraft.errors import ForedraftError
from foredraft.models.config import Json, ModelConfig
from foredraft.models.source import ModelSource
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Entry, Sample
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.settings import LearningSettings

TUNING_RATE = 0.4
"""Of a fresh drafter's learning rate, for one that has been trained before."""
_RATE_WIDTH = 576  # wider models get less

_Trained = TypeVar("_Trained", BlockSource, FlexSource)


@dataclass(frozen=True)
class Stage:
    """The training of one drafter."""

    method: str
    """The method that can run once it is done."""
    folder: Path
    share: float
    """Of the training time."""
    rate: float


def learning_rate(learning: LearningSettings, usual: float, target: ModelConfig) -> float:
    fresh = usual * min(1, math.sqrt(_RATE_WIDTH / target.hidden_size))
    return learning.learning_rate or fresh * (TUNING_RATE if learning.init else 1)


def open_init(kind: type[_Trained], name: str, target: ModelSource, tokenizer: Tokenizer) -> _Trained:
    """The drafter that `--init` names."""
    source = find_bundled(kind, target, lambda: tokenizer.digest) if name == "bundled" else open_drafter(name)
    if not isinstance(source, kind):
        found = f"{name} is {source.kind}" if source else f"none is bundled for {target.name}"
        raise ForedraftError(f"--init takes {kind.kind}, and {found}; name its folder, or leave it out.")
    source.check_shape(target, tokenizer.digest)
    return source


def read_samples(entries: Sequence[Entry], teacher: Teacher, aux_hidden_layers: Sequence[int]) -> Iterator[Sample]:
    """The samples, with the states of these layers only."""
    return (
        replace(sample, states=teacher.states_at(sample.states, aux_hidden_layers))
        for sample in map(Entry.read, entries)
    )


class Recipe(Protocol):
    stages: list[Stage]
    layers: list[int]
    """Of the target, whose states are stored. The last layer is among them."""
    parameters: int

    def student(self, stage: Stage, teacher: Teacher, entries: Sequence[Entry]) -> Any:
        """A module for `fitting.fit`, whose `tensors()` are in the checkpoint's layout."""

    def config(self, student: Any) -> Json:
        """What is written to config.json."""

    def measure(self, stage: Stage, teacher: Teacher, folder: Path, entries: Sequence[Entry]) -> float:
        """Tokens per step, with the stage's drafter as it is written in `folder`."""
