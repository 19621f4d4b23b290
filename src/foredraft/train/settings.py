"""The settings of a training run, which are checked before anything is loaded or written."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.errors import ForedraftError
from foredraft.params import MAX_DRAFT_TOKENS, check_int, check_quantize

TRAINABLE = ("dflash", "d2sd", "flexdraft")
WORK = "work"
"""The folder inside --out that only resuming needs."""
GENERATION_SHARE = 0.25
"""Generating replies may take at most this share of --time."""
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True, kw_only=True)
class GenerationSettings:
    """How the target generates its replies. With the prompts and the target, these decide the training data.

    The field names are stored in corpus.json and in a drafter's config.json.
    """

    max_tokens: int
    max_context: int
    quantize: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    regenerate: bool

    def __post_init__(self) -> None:
        check_int("--max-tokens", self.max_tokens, 2)
        check_int("--max-context", self.max_context, 4)
        check_quantize(self.quantize)


@dataclass(frozen=True, kw_only=True)
class LearningSettings:
    """What is trained and how. With the training data, these decide the drafter.

    None stands for the method's default on a CPU, or for the value in the drafter that `init` names. `sizing` fills in
    the batch, and larger shapes on a GPU. The field names are stored in run.json and in a drafter's config.json.
    """

    method: str
    init: str | None
    layers: int | None
    mlp_size: int | None
    block_size: int | None
    calibration: str | None
    batch: int | None
    learning_rate: float | None
    bits: int
    seed: int
    papers_layout: bool | None = None
    """Whether a new block drafter has the DFlash paper's five taps, and the target's own heads and MLP width."""

    def __post_init__(self) -> None:
        if self.method not in TRAINABLE:
            raise ForedraftError(f"The method {self.method!r} has nothing to train; use {', '.join(TRAINABLE)}.")
        least_mlp = int(self.method != "flexdraft")  # FlexDraft can do without its calibration MLP.
        for name, size, *limits in (("--layers", self.layers, 1, 64), ("--mlp-size", self.mlp_size, least_mlp, 2**17)):
            if size is None:
                continue
            check_int(name, size, *limits)
            if self.init:
                raise ForedraftError(f"A drafter keeps the shape of its --init; drop {name}.")
        if self.block_size is not None:
            check_int("--block-size", self.block_size, 2, MAX_DRAFT_TOKENS + 1)
        choices = ("previous", "bonus" if self.method == "flexdraft" else "none")
        if self.calibration not in (None, *choices):
            raise ForedraftError(f"With --method {self.method}, --calibration takes {' or '.join(choices)}.")
        if self.batch is not None:
            check_int("--batch", self.batch, 1, 2**16)
        check_int("--seed", self.seed, 0, 2**30)
        if self.learning_rate is not None:
            _check_positive("--learning-rate", self.learning_rate)
        if self.bits not in (8, 16):
            raise ForedraftError(f"--bits must be 8 or 16, not {self.bits}.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """All the options of `foredraft train`.

    A resumed run must keep its model, prompts, `generation` and `learning`. The limits on time, epochs and disk may
    change.
    """

    model: str
    prompts: Sequence[Path]
    """The prompt files. With none, the model writes its own prompts."""
    out: Path
    data: Path | None
    generation: GenerationSettings
    learning: LearningSettings
    seconds: float
    epochs: float
    disk_bytes: float | None
    threads: int | None
    device: str

    def __post_init__(self) -> None:
        _check_positive("--epochs", self.epochs)
        if self.disk_bytes is not None:
            _check_positive("--disk", self.disk_bytes)
        if self.threads is not None:
            check_int("--threads", self.threads, 1, 1024)
        if self.device not in ("auto", "cpu"):
            raise ForedraftError(f"There is no --device {self.device!r}; use auto, which takes a GPU if any, or cpu.")

    @property
    def data_folder(self) -> Path:
        return self.data or self.out / WORK / "data"

    @property
    def run_record(self) -> Path:
        """The file that holds the settings with which the run was begun."""
        return self.out / WORK / "run.json"


def parse_duration(text: str) -> float:
    """Converts a duration such as "90s", "45m", "1.5h" or "1h30m" to seconds."""
    part = r"(\d+\.?\d*|\.\d+)\s*(s|m|h|d)(?:ec(?:ond)?|in(?:ute)?|(?:ou)?r|ay)?s?\s*"
    spelt = text.strip().lower()
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, spelt))
    if len(spelt) > 40 or not re.fullmatch(f"(?:{part})+", spelt) or not seconds:
        raise ForedraftError(f"--time takes a length with its unit, such as 90s, 45m or 2h, not {text!r}.")
    return seconds


def _check_positive(name: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise ForedraftError(f"{name} must be a positive number.")
