"""The training loop, which is the same for every method."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from foredraft.errors import ForedraftError
from foredraft.train.data.batches import Batches
from foredraft.train.files import write_tensors
from foredraft.train.trainer.distributed import Processes
from foredraft.train.trainer.soap import Soap

SAVE_SECONDS = 60.0
_WARM_UP_STEPS = 20
_DECAY_SHARE = 0.7  # The learning rate falls linearly to zero over this last share of a stage.
# The drafter is evaluated at these fractions of a stage, and at its end.
_EVALUATION_POINTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
_MEASURING_SHARE = 0.04  # Evaluations are skipped while they have taken more than this share of the time.
_MOST_LOSSES = 400  # The loss curve has at most this many points.


class Point(NamedTuple):
    """A point on a training curve: its value after this many anchors and seconds of training."""

    anchors: int
    seconds: float
    value: float


@dataclass
class History:
    """The progress of a stage. With the weights and the optimiser's state, it is all that resuming needs.

    The field names are stored in history.json and in the saved state.
    """

    steps: int = 0
    cursor: int = 0
    anchors: int = 0
    seconds: float = 0.0
    measuring_seconds: float = 0.0
    loss: float = 0.0
    losses: list[Point] = field(default_factory=list)
    tokens_per_step: list[Point] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The limits and hyperparameters of a stage, which ends when its seconds or its epochs are used up."""

    title: str
    seconds: float
    epochs: float
    rate: float
    """The peak learning rate."""
    batch: int
    """The number of anchors in a step, for each process."""
    seed: int
    state: Path
    """The file in which the weights, the optimiser's state and the history are saved for resuming."""


def fit(
    student: torch.nn.Module,
    batches: Batches,
    measure: Callable[[], float],
    plan: Plan,
    processes: Processes,
    dtype: torch.dtype,
) -> History:
    """Trains `student` until the plan is used up, resuming from the saved state if there is one.

    `student(batch, progress)` returns the loss to minimise and the loss to report, where `progress` runs from 0 to 1.
    `measure()` returns the tokens per step on held-out prompts, and only the main process calls it.
    """
    optimiser = Soap(student.to(processes.device).named_parameters(), dtype)
    tensors = student.state_dict() | optimiser.state
    history = _restore(plan.state, tensors) if plan.state.exists() else History()
    model = processes.accelerator.prepare_model(student)
    saved, clock, batch_size = history.seconds, time.monotonic(), min(plan.batch, batches.epoch_anchors)

    def progress() -> float:
        by_time = history.seconds / plan.seconds if history.steps else 0
        return max(by_time, history.anchors / (plan.epochs * batches.epoch_anchors))

    def record_speed() -> None:
        started = time.monotonic()
        history.tokens_per_step.append(Point(history.anchors, history.seconds, measure()))
        history.measuring_seconds += time.monotonic() - started

    while (before := progress()) < 1:
        history.steps += 1
        torch.manual_seed(hash((plan.seed, history.steps, processes.index)) % 2**32)
        batch, history.cursor, anchors = batches.take(history.cursor, batch_size, processes.size, processes.index)
        objective, reported = model(batch, before)
        processes.accelerator.backward(objective)
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        loss, seconds = processes.mean(float(reported), time.monotonic() - clock)
        clock = time.monotonic()
        if not math.isfinite(loss):
            raise ForedraftError("The loss is no longer a number; start in a new folder with a lower --learning-rate.")
        optimiser.step(history.steps, plan.rate * min(1, history.steps / _WARM_UP_STEPS, (1 - before) / _DECAY_SHARE))

        history.anchors += anchors
        history.seconds += seconds
        history.loss += (loss - history.loss) / min(history.steps, 32)
        if progress() * _MOST_LOSSES > len(history.losses):
            history.losses.append(Point(history.anchors, history.seconds, history.loss))
        detail = f"step {history.steps}, loss {history.loss:.2f}"
        detail += "".join(f", {point.value:.2f} tokens/step" for point in history.tokens_per_step[-1:])
        processes.display.progress(plan.title, progress(), detail)
        if not processes.is_main:
            continue
        due = any(before < mark <= progress() < 1 for mark in _EVALUATION_POINTS)
        if due and history.measuring_seconds <= _MEASURING_SHARE * history.seconds:
            record_speed()
        if history.seconds - saved >= SAVE_SECONDS:
            write_tensors(plan.state, tensors, {"history": json.dumps(asdict(history))})
            saved = history.seconds
    if processes.is_main:
        record_speed()
    return history


def _restore(path: Path, tensors: dict[str, torch.Tensor]) -> History:
    """Loads a saved state into `tensors` in place, and returns its history."""
    try:
        with safe_open(path, framework="pt") as state:
            for name, tensor in tensors.items():
                tensor.copy_(state.get_tensor(name))
            return TypeAdapter(History).validate_python(json.loads(state.metadata()["history"]))
    except (SafetensorError, OSError, RuntimeError, TypeError, KeyError, ValueError) as error:
        raise ForedraftError(f"{path} is damaged; delete it to train this stage from its start.") from error
