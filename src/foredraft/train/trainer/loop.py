"""The training loop, which is the same for every method.

A step's operations do not depend on how many replies it holds, and the host waits for the device only to log. Before
PyTorch 2.10, FlexDraft's experts are the exception, and wait in each layer.
"""

import json
import math
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from foredraft.errors import ForedraftError
from foredraft.train.data.batches import Batches
from foredraft.train.data.packing import Batch, load_ahead
from foredraft.train.files import write_tensors
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.trainer.allocator import keep_freed_memory
from foredraft.train.trainer.distributed import Processes
from foredraft.train.trainer.soap import Soap

SAVE_SECONDS = 60.0
"""The state is saved this often for each `_SAVE_BYTES` of it, so that a large one takes little of the time."""
_SAVE_BYTES = 1e9
_LOG_SECONDS = 1.0  # The host reads the losses, and so waits for the device, about this often.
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
    """The number of the next batch."""
    anchors: int = 0
    seconds: float = 0.0
    measuring_seconds: float = 0.0
    loss: float = 0.0
    losses: list[Point] = field(default_factory=list)
    tokens_per_step: list[Point] = field(default_factory=list)

    def add_step(self, anchors: int, seconds: float, loss: float) -> None:
        """Counts a step that took `seconds`, and brought the total to so many `anchors`."""
        if not math.isfinite(loss):
            raise ForedraftError("The loss is no longer a number; start in a new folder with a lower --learning-rate.")
        self.steps, self.anchors, self.seconds = self.steps + 1, anchors, self.seconds + seconds
        self.loss += (loss - self.loss) / min(self.steps, 32)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The limits and hyperparameters of a stage, which ends when its seconds or its epochs are used up."""

    title: str
    seconds: float
    epochs: float
    rate: float
    """The peak learning rate."""
    block_size: int
    seed: int
    state: Path
    """The file in which the weights, the optimiser's state and the history are saved for resuming."""


def fit(
    student: torch.nn.Module,
    batches: Batches,
    teacher: Teacher,
    measure: Callable[[], float],
    plan: Plan,
    processes: Processes,
) -> History:
    """Trains `student` until the plan is used up, resuming from the saved state if there is one.

    `student(batch, progress)` returns the loss to minimise and the loss to report, where `progress` runs from 0 to 1.
    `measure()` returns the tokens per step on held-out prompts, and only the main process calls it.
    """
    if processes.device.type == "cpu":
        keep_freed_memory()
    optimiser = Soap(student.to(processes.device).named_parameters(), teacher.pointwise)
    history = _restore(plan.state, student, optimiser) if plan.state.exists() else History()
    model = processes.accelerator.prepare_model(student)
    state = student.state_dict() | optimiser.state
    save_seconds = SAVE_SECONDS * max(1, sum(tensor.nbytes for tensor in state.values()) / _SAVE_BYTES)
    saved, clock, pace = history.seconds, time.monotonic(), _LOG_SECONDS

    def progress(anchors: int, seconds: float) -> float:
        return max(seconds / plan.seconds, anchors / (plan.epochs * batches.epoch_anchors))

    def record_speed() -> None:
        started = time.monotonic()
        history.tokens_per_step.append(Point(history.anchors, history.seconds, measure()))
        history.measuring_seconds += time.monotonic() - started

    first = history.cursor + processes.index
    with closing(load_ahead(batches, first, processes.size, plan.block_size, teacher.states, plan.seed)) as loader:
        while (now := progress(history.anchors, history.seconds)) < 1:
            # Until the losses are read, time passes at the last known pace, on which all the processes agree.
            mark = min(each for each in (*_EVALUATION_POINTS, 1) if each > now)
            totals = [history.anchors]
            reported: list[torch.Tensor] = []
            while not reported or (now < mark and pace * len(reported) < min(_LOG_SECONDS, save_seconds)):
                number = history.steps + len(totals)
                torch.manual_seed(hash((plan.seed, number, processes.index)) % 2**32)
                rate = plan.rate * min(1, number / _WARM_UP_STEPS, (1 - now) / _DECAY_SHARE)
                reported.append(train_step(model, optimiser, next(loader), now, number, rate))
                totals.append(totals[-1] + sum(batches.anchors(history.cursor + k) for k in range(processes.size)))
                history.cursor += processes.size
                now = progress(totals[-1], history.seconds + pace * len(reported))

            *losses, seconds = processes.mean(*torch.stack(reported).tolist(), time.monotonic() - clock)
            clock, pace = time.monotonic(), seconds / len(losses)
            for anchors, loss in zip(totals[1:], losses, strict=True):
                history.add_step(anchors, pace, loss)
                if (now := progress(anchors, history.seconds)) * _MOST_LOSSES > len(history.losses):
                    history.losses.append(Point(anchors, history.seconds, history.loss))
            detail = f"step {history.steps}, loss {history.loss:.2f}"
            detail += "".join(f", {point.value:.2f} tokens/step" for point in history.tokens_per_step[-1:])
            processes.display.progress(plan.title, now, detail)
            if not processes.is_main:
                continue
            if mark <= now < 1 and history.measuring_seconds <= _MEASURING_SHARE * history.seconds:
                record_speed()
            if history.seconds - saved >= save_seconds:
                write_tensors(plan.state, state, {"history": json.dumps(asdict(history))})
                saved = history.seconds
    if processes.is_main:
        record_speed()
    return history


def train_step(
    model: torch.nn.Module, optimiser: Soap, batch: Batch, progress: float, number: int, rate: float
) -> torch.Tensor:
    """Queues the step with this number, and returns the loss to report without waiting for it."""
    objective, reported = model(batch, progress)
    objective.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step(number, rate)
    return torch.as_tensor(reported)


def _restore(path: Path, student: torch.nn.Module, optimiser: Soap) -> History:
    """Loads a saved state in place, and returns its history."""
    try:
        with safe_open(path, framework="pt") as state:
            for name, tensor in student.state_dict().items():
                tensor.copy_(state.get_tensor(name))
            optimiser.load(state.get_tensor)
            return TypeAdapter(History).validate_python(json.loads(state.metadata()["history"]))
    except (SafetensorError, OSError, RuntimeError, TypeError, KeyError, ValueError) as error:
        raise ForedraftError(f"{path} is damaged; delete it to train this stage from its start.") from error
