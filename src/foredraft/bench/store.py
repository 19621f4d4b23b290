"""The results folder. Its files are replaced whole or appended to, so a run may be killed at any moment."""

import json
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, Generic

import psutil

from foredraft.bench.codec import T, from_json, to_json
from foredraft.bench.contender import Attempt
from foredraft.bench.settings import Settings
from foredraft.data.files import locked, write_bytes
from foredraft.errors import ForedraftError

FORMAT = 1
RUN, CASES, RESULTS, PLOT, LANES = "run.json", "cases.jsonl", "results.json", "results.png", "timeline.png"


@dataclass(frozen=True, kw_only=True)
class Run:
    """What is settled before the first case."""

    format: int
    machine: dict[str, object]
    settings: dict[str, Any]
    contenders: dict[str, dict[str, object]]
    skipped: list[str | None]
    """For each prompt, why it is left out, if it is."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """A group of prompts that every contender answers, one contender after another."""

    concurrency: int
    repeat: int
    prompts: list[int]
    """Indices into the settings' prompts."""
    attempts: dict[str, Attempt]
    """By contender, in the order that they ran. Empty if one refused."""
    refusal: str | None = None


class Journal(Generic[T]):
    """A file with a record on each line. If a `version` is given, every record's `format` must be that."""

    def __init__(self, path: Path, kind: type[T], version: int | None = None) -> None:
        self._path, self._kind, self._version = path, kind, version

    def read(self) -> list[T]:
        """A last line that a kill cut short is removed."""
        path, records = self._path, []
        data = path.read_bytes() if path.exists() else b""
        *lines, torn = data.split(b"\n")
        for number, line in enumerate(lines, 1):
            try:
                fields = json.loads(line)
                if self._version and fields["format"] != self._version:
                    raise ForedraftError(f"{path} is in format {fields['format']!r}; upgrade foredraft to read it")
                records.append(from_json(self._kind, fields))
            except (ValueError, TypeError, KeyError):
                raise ForedraftError(f"{path}, line {number} is damaged; delete it to measure it again") from None
        if torn:
            os.truncate(path, len(data) - len(torn))
        return records

    def add(self, record: T) -> None:
        with _writing(self._path.parent), self._path.open("ab") as file:
            file.write(to_json(record).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())


class Store:
    """Holds a run, if one has begun, and its finished cases. Use `open_store`."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder = folder
        self.run: Run | None = None
        self.cases: list[Case] = []
        self._settings = json.loads(to_json(settings))
        self._journal = Journal(folder / CASES, Case)
        self._machine = describe_machine()
        if (folder / RUN).exists():
            self.run = self._read_run()
            self._check_same("with other settings", self.run.settings, self._settings)
            self.cases = self._journal.read()
        elif taken := next((name for name in (CASES, RESULTS, PLOT, LANES) if (folder / name).exists()), None):
            raise ForedraftError(f"{folder} already has a {taken} but no {RUN}; choose another --out")

    def begin(self, contenders: dict[str, dict[str, object]], skipped: list[str | None]) -> None:
        self.run = Run(
            format=FORMAT, machine=self._machine, settings=self._settings, contenders=contenders, skipped=skipped
        )
        self.write(RUN, to_json(self.run, indent=1).encode())

    def check_resumable(self, contenders: dict[str, dict[str, object]]) -> None:
        """Finished results can be read anywhere, but cases are added only under the conditions of the first."""
        assert self.run
        self._check_same("on another machine or release", self.run.machine, self._machine)
        for name, description in contenders.items():
            self._check_same(f"in which {name} was different", self.run.contenders[name], description)

    def add(self, case: Case) -> None:
        self._journal.add(case)
        self.cases.append(case)

    def write(self, name: str, content: bytes) -> None:
        write_result(self.folder / name, content)

    def _read_run(self) -> Run:
        try:
            saved = json.loads((self.folder / RUN).read_bytes())
            if saved["format"] == FORMAT:
                return from_json(Run, saved)
        except (ValueError, TypeError, KeyError):
            raise ForedraftError(f"{self.folder / RUN} is damaged or not a benchmark's; choose another --out") from None
        raise ForedraftError(f"{self.folder} is in format {saved['format']!r}, not {FORMAT}; choose another --out")

    def _check_same(self, difference: str, saved: dict[str, Any], current: dict[str, Any]) -> None:
        for key, value in current.items():
            if saved.get(key) != value:
                detail = f"{key} was {saved.get(key)!r}, is now {value!r}"
                raise ForedraftError(
                    f"{self.folder} holds a run {difference} ({detail if len(detail) < 120 else f'the {key} differ'}); "
                    "choose another --out"
                )


@contextmanager
def results_folder(folder: Path) -> Iterator[None]:
    """Makes or reopens the folder, and keeps other runs out of it meanwhile."""
    with locked(folder):
        yield


@contextmanager
def open_store(folder: Path, settings: Settings) -> Iterator[Store]:
    with results_folder(folder):
        with _writing(folder):
            store = Store(folder, settings)
        yield store


def write_result(path: Path, content: bytes) -> None:
    write_bytes(path, content)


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


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForedraftError(f"cannot keep results in {folder}: {error.strerror}; choose another --out") from None
