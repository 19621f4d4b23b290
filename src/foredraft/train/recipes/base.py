"""The interface that a method implements to be trained, and the helpers that the recipes share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from foredraft.checkpoints.fields import Json
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.drafters.loading.protocol import Target
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.ops.protocol import Backend
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Entry, Sample
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.settings import LearningSettings
from foredraft.train.sizing import DrafterSize

TUNING_RATE = 0.4
"""A drafter that starts from trained weights gets this fraction of a new drafter's learning rate."""
_RATE_WIDTH = 576  # For a wider target, the learning rate is scaled by sqrt(576 / hidden size).

_Trained = TypeVar("_Trained", BlockSource, FlexSource)


@dataclass(frozen=True)
class Stage:
    """The training of one drafter. D²SD has two stages, and the other methods have one."""

    method: str
    """The method that can run once this stage is finished."""
    folder: Path
    share: float
    """The stage's share of the training time and of the epochs."""
    rate: float
    """The peak learning rate."""


def learning_rate(learning: LearningSettings, usual: float, target: ModelSpec) -> float:
    """Returns --learning-rate if it was given, and otherwise the method's `usual` rate scaled for this run."""
    fresh = usual * min(1, math.sqrt(_RATE_WIDTH / target.hidden_size))
    return learning.learning_rate or fresh * (TUNING_RATE if learning.init else 1)


def open_init(kind: type[_Trained], name: str, target: ModelSource, tokenizer: Tokenizer) -> _Trained:
    """Opens the drafter that `--init` names, and checks that it is of this kind and fits the target."""
    source = kind.default_for(Target(target)) if name == "bundled" else open_drafter(name)
    if not isinstance(source, kind):
        found = f"{name} is {source.kind}" if source else f"none is bundled for {target.name}"
        raise ForedraftError(f"--init takes {kind.kind}, and {found}; name its folder, or leave it out.")
    source.check_shape(target, tokenizer.digest)
    return source


def read_samples(entries: Sequence[Entry], teacher: Teacher, aux_hidden_layers: Sequence[int]) -> Iterator[Sample]:
    """Yields the entries' samples, with the hidden states of the given layers on the training device."""
    for entry in entries:
        states = teacher.states.prepare([(entry, entry.length - 1)])()
        yield Sample(entry.number, entry.tokens(), entry.reply_start, teacher.states_at(states, aux_hidden_layers))


class Recipe(DrafterSize, Protocol):
    """The part of training that differs between methods."""

    stages: list[Stage]

    def student(self, stage: Stage, teacher: Teacher, entries: Sequence[Entry]) -> Any:
        """Builds the module that `trainer.loop.fit` trains. Its `tensors()` returns the checkpoint's tensors."""

    def config(self, student: Any) -> Json:
        """Returns the contents of the drafter's config.json."""

    def measure(
        self, stage: Stage, teacher: Teacher, folder: Path, entries: Sequence[Entry], backend: Backend
    ) -> float:
        """Returns the tokens per step on `entries` of the stage's drafter, as it has been exported to `folder`."""
