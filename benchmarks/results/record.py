"""What a suite leaves in its folder beside its runs. The page is drawn from these files alone."""

import json
from dataclasses import dataclass
from pathlib import Path

from foredraft.bench.codec import from_json, to_json
from foredraft.bench.store import CASES, RUN, Case, Journal, Run, write_result
from foredraft.bench.summary import Row, Speed, Summary, summarise

_RECORD = "suite.json"


@dataclass(frozen=True, kw_only=True)
class PeerRecord:
    engine: str
    version: str
    command: str
    speculative: bool
    batches: bool


@dataclass(frozen=True, kw_only=True)
class Terms:
    """A suite resumes only under equal terms."""

    model: str
    quantize: str | None
    source: str | None
    """The name of the file of prompts. None for the built-in ones."""
    runs: list[str]
    peers: dict[str, PeerRecord]
    missing: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Record:
    terms: Terms
    commit: str
    bandwidths: list[float]
    """Bytes a second, before and after each run."""
    finished: str | None = None
    """The date."""


def read_record(folder: Path) -> Record | None:
    return from_json(Record, json.loads(path.read_text())) if (path := folder / _RECORD).exists() else None


def write_record(folder: Path, record: Record) -> None:
    write_result(folder / _RECORD, to_json(record, indent=1).encode())


class Measured:
    """One finished run: a temperature and a concurrency."""

    def __init__(self, folder: Path) -> None:
        self.run = from_json(Run, json.loads((folder / RUN).read_text()))
        self._cases = Journal(folder / CASES, Case).read()
        self._summaries: dict[str, Summary] = {}
        self.names = list(self.run.contenders)
        self.temperature: float = self.run.settings["temperature"]
        self.concurrency: int = self.run.settings["concurrencies"][0]

    def summary(self, baseline: str | None = None) -> Summary:
        baseline = baseline or self.names[0]
        if baseline not in self._summaries:
            self._summaries[baseline] = summarise(self.run, self._cases, baseline)
        return self._summaries[baseline]

    def rows(self, baseline: str | None = None) -> dict[str, Row]:
        return {row.contender: row for row in self.summary(baseline).rows}

    def categories(self) -> dict[str, dict[str, Row]]:
        """By category and then by contender, with ratios to the first contender."""
        found: dict[str, dict[str, Row]] = {}
        for row in self.summary().categories:
            found.setdefault(str(row.category), {})[row.contender] = row
        return found

    def texts(self, name: str) -> dict[tuple[str, int, int], str]:
        """A contender's replies by prompt, turn and length limit, so that they can be compared between suites."""
        prompts, limit = self.run.settings["prompts"], self.run.settings["max_tokens"]
        return {
            (json.dumps(prompts[index]), turn, limit): reply.text
            for case in self._cases
            if case.attempts
            for index, replies in zip(case.prompts, case.attempts[name].replies, strict=True)
            for turn, reply in enumerate(replies)
        }

    def mean_prompt_tokens(self) -> float:
        attempts = [case.attempts[self.names[0]] for case in self._cases if case.attempts]
        lengths = [replies[0].prompt_tokens for attempt in attempts for replies in attempt.replies]
        return sum(lengths) / len(lengths)


@dataclass(frozen=True)
class Finished:
    """A suite that ran to its end."""

    name: str
    title: str
    record: Record
    runs: list[Measured]

    @property
    def peers(self) -> dict[str, PeerRecord]:
        return self.record.terms.peers

    @property
    def bandwidth(self) -> float:
        return max(self.record.bandwidths)

    @property
    def pass_bytes(self) -> int:
        run = self.runs[0]
        return int(str(run.run.contenders[run.names[0]]["pass_bytes"]))

    @property
    def limit(self) -> float:
        """The tokens a second of plain decoding, were reading the weights its only cost."""
        return self.bandwidth / self.pass_bytes

    def by_temperature(self) -> dict[float, list[Measured]]:
        found: dict[float, list[Measured]] = {}
        for run in self.runs:
            found.setdefault(run.temperature, []).append(run)
        return found

    def decode(self, row: Row) -> Speed | None:
        """None for a peer that made the requests queue."""
        peer = self.peers.get(row.contender)
        return None if peer and not peer.batches and row.concurrency > 1 else row.decode


def read_finished(folder: Path, title: str) -> Finished | None:
    record = read_record(folder)
    if record is None or not record.finished:
        return None
    return Finished(folder.name, title, record, [Measured(folder / name) for name in record.terms.runs])
