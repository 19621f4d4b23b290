"""Runs cases one after another within a time budget, and saves each outcome as it comes."""

import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks.gpu.cases import Case
from benchmarks.gpu.files import ModelFolder
from benchmarks.gpu.measures import Bench, Figures
from benchmarks.gpu.worker import Worker
from foredraft.cli.terminal import notify
from foredraft.data.journal import Journal
from foredraft.errors import ForedraftError

_CASE_SECONDS = 240  # No case should take so long, even while it compiles, so one that does has probably hung.


@dataclass(kw_only=True)
class Outcome:
    case: str
    conditions: str
    figures: Figures = field(default_factory=dict)
    """A case that failed keeps the figures that it had got."""
    problem: str | None = None


class Outcomes:
    """The saved outcomes of runs under these `conditions`: the machine, the versions and the options."""

    def __init__(self, path: Path, conditions: str) -> None:
        self.conditions = conditions
        self._journal = Journal(path, Outcome)
        self.add = self._journal.add

    def latest(self) -> dict[str, Outcome]:
        return {each.case: each for each in self._journal.records if each.conditions == self.conditions}

    def finished(self) -> set[str]:
        return {name for name, outcome in self.latest().items() if not outcome.problem}


def run_cases(
    cases: Mapping[str, Case], bench: Bench, worker: Worker, outcomes: Outcomes, deadline: float
) -> list[str]:
    """Return the names of the cases that failed, or that had not begun by the `deadline` of `time.monotonic`."""
    models, waiting, failed = ModelFolder(bench.folder, bench.sizes), list(cases), []
    try:
        while waiting and (started := time.monotonic()) < deadline:
            name = waiting.pop(0)
            case, outcome = cases[name], Outcome(case=name, conditions=outcomes.conditions)
            try:
                models.provide(case.files, later=[file for other in waiting for file in cases[other].files])
                for figures in worker.run(partial(case.measure, bench), _CASE_SECONDS):
                    outcome.figures |= figures
            except (ForedraftError, OSError) as error:
                outcome.problem = " ".join(str(error).replace(f"{bench.folder}{os.sep}", "").split())
                failed.append(name)
            outcomes.add(outcome)
            notify(f"{name}, {time.monotonic() - started:.0f} s: {outcome.problem or 'done'}")
    finally:
        shutil.rmtree(bench.folder, ignore_errors=True)
    if waiting:
        notify(f"The time ran out before {', '.join(waiting)}. Run the same command to resume, but without --fresh.")
    return failed + waiting
