"""What a method brings to a run. Gathering, the loop, resuming and reporting are shared."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from foredraft.model.config import Json
from foredraft.train.corpus import Entry
from foredraft.train.teacher import Teacher


@dataclass(frozen=True)
class Stage:
    """The training of one drafter."""

    method: str
    """The method that can run once it is done."""
    folder: Path
    share: float
    """Of the training time."""
    rate: float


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
