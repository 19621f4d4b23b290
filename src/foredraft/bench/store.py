"""A benchmark's results folder. Files are replaced atomically or appended to, so a run may be killed at any moment."""

import json
import os
import platform
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import psutil
from pydantic import TypeAdapter

from foredraft.bench.contender import Attempt
from foredraft.bench.settings import BenchSettings
from foredraft.data.files import refuse_taken, write_bytes
from foredraft.data.journal import Journal, to_json
from foredraft.errors import ForedraftError

FORMAT = 1
RUN, CASES, RESULTS, PLOT, TIMELINE = "run.json", "cases.jsonl", "results.json", "results.png", "timeline.png"


@dataclass(frozen=True, kw_only=True)
class Run:
    """The conditions of a run, which are saved before its first case."""

    format: int = FORMAT
    machine: dict[str, object]
    settings: dict[str, Any]
    contenders: dict[str, dict[str, object]]
    skipped: list[str | None]
    """For each prompt, the reason why it is left out, or None."""
    identities: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The identity of each method. Release 0.1 stored none."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """A group of concurrent prompts that every contender answers, one contender after another."""

    concurrency: int
    repeat: int
    prompts: list[int]
    """Indices into the settings' prompts."""
    attempts: dict[str, Attempt]
    """Each contender's attempt, in the order in which they ran. It is empty until measured, or if one refused."""
    refusal: str | None = None


class Store:
    """The run in a folder, if one has begun, and its finished cases. The caller holds the folder's lock."""

    def __init__(self, folder: Path, settings: BenchSettings) -> None:
        self.folder, self.settings = folder, settings
        self._settings_json = json.loads(to_json(settings))
        self.run = read_run(folder) if (folder / RUN).exists() else None
        if self.run:
            self._check_same("with other settings", self.run.settings, self._settings_json)
        else:
            refuse_taken(folder, (RUN, CASES, RESULTS, PLOT, TIMELINE, "timeline-*.json"))
            for spec in settings.methods:
                spec.smc()  # Only a new run is checked, since a stored one may have settings that its release allowed.
        self.cases = Journal(folder / CASES, Case)
        for number, case in enumerate(self.cases.records, 1):
            if self.run and not _belongs(case, self.run):
                raise ForedraftError(f"{folder / CASES}, line {number} is damaged; delete it to measure it again")

    def begin(
        self,
        contenders: dict[str, dict[str, object]],
        skipped: list[str | None],
        identities: Mapping[str, dict[str, Any]] | None = None,
    ) -> Run:
        self.run = Run(
            machine=describe_machine(),
            settings=self._settings_json,
            contenders=contenders,
            skipped=skipped,
            identities=dict(identities or {}),
        )
        write_bytes(self.folder / RUN, to_json(self.run, indent=1).encode())
        return self.run

    def resume(self, contenders: dict[str, dict[str, object]]) -> Run:
        """Refuse to add cases under other conditions than those of the first. Finished runs can be read anywhere."""
        assert self.run
        self._check_same("on another machine or release", self.run.machine, describe_machine())
        for name, description in contenders.items():
            self._check_same(f"in which {name} was different", self.run.contenders[name], description)
        return self.run

    def check_identities(self, identities: Mapping[str, dict[str, Any]]) -> None:
        """Refuse a run, even a finished one, whose figures are those of other weights or another drafter."""
        assert self.run
        for name in identities.keys() & self.run.identities.keys():
            self._check_same(f"in which {name} was different", self.run.identities[name], identities[name])

    def _check_same(self, difference: str, saved: dict[str, Any], current: dict[str, Any]) -> None:
        for key, value in current.items():
            if saved.get(key) != value:
                detail = f"{key} was {saved.get(key)!r}, is now {value!r}"
                detail = detail if len(detail) < 120 else f"the {key} differ"
                raise ForedraftError(f"{self.folder} holds a run {difference} ({detail}); choose another --out")


def _belongs(case: Case, run: Run) -> bool:
    is_complete = bool(case.refusal) or case.attempts.keys() == run.contenders.keys()
    return is_complete and all(0 <= index < len(run.skipped) for index in case.prompts)


def read_run(folder: Path) -> Run:
    try:
        saved = json.loads((folder / RUN).read_bytes())
        if saved["format"] == FORMAT:
            return TypeAdapter(Run).validate_python(saved)
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ForedraftError(f"{folder / RUN} is damaged or not a benchmark's; choose another --out") from None
    raise ForedraftError(f"{folder} is in format {saved['format']!r}, not {FORMAT}; choose another --out")


def describe_machine() -> dict[str, object]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return {
        "processor": model[1] if model else platform.processor() or platform.machine(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        **{name: found.version for name in ("foredraft", "torch") for found in distributions(name=name)},
    }
