"""What a method brings to a run. Gathering, the loop, resuming and reporting are shared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from foredraft.model.config import Json, ModelConfig
from foredraft.train.corpus import Entry
from foredraft.train.settings import Learning
from foredraft.train.teacher import Teacher

TUNING_RATE = 0.4
"""Of a fresh drafter's learning rate, for one that has been trained before."""
_RATE_WIDTH = 576  # wider models get less


@dataclass(frozen=True)
class Stage:
    """The training of one drafter."""

    method: str
    """The method that can run once it is done."""
    folder: Path
    share: float
    """Of the training time."""
    rate: float


def learning_rate(learning: Learning, usual: float, target: ModelConfig) -> float:
    fresh = usual * min(1, math.sqrt(_RATE_WIDTH / target.hidden_size))
    return learning.learning_rate or fresh * (TUNING_RATE if learning.init else 1)


class Recipe(Protocol):
    stages: list[Stage]
    layers: list[int]
    """Of the target, whose states are stored. The last layer is among them."""
    parameters: int

    def student(self, stage: Stage, teacher: Teacher, entries: Sequence[Entry]) -> torch.nn.Module:
        """See `fitting.fit`."""

    def write(self, student: Any, teacher: Teacher, folder: Path, training: Json) -> None: ...

    def measure(self, stage: Stage, teacher: Teacher, folder: Path, entries: Sequence[Entry]) -> float:
        """Tokens per step, with the stage's drafter as it is written in `folder`."""
