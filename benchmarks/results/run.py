"""Runs one suite, or what is left of it. Its contenders are started once and stay up for all its runs."""

import datetime
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from benchmarks.results.bandwidth import read_bandwidth
from benchmarks.results.plan import Plan
from benchmarks.results.record import PeerRecord, Record, Terms, read_record, write_record
from benchmarks.results.servers import serving
from benchmarks.results.suites import model_name
from foredraft.bench.contender import Contender
from foredraft.bench.runner import run_cases, start_contenders
from foredraft.bench.store import open_store, results_folder
from foredraft.cli.progress import show_progress
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource


def run_suite(plan: Plan, source: str | None, folder: Path) -> None:
    with results_folder(folder), ExitStack() as stack:
        record = _open_record(_terms(plan, source), folder)
        stores = {name: stack.enter_context(open_store(folder / name, runs)) for name, runs in plan.runs.items()}
        if record.finished:
            return
        contenders = _start(plan, folder, stack)
        record.bandwidths.append(read_bandwidth())
        for name, settings in plan.runs.items():
            print(f"{plan.suite.name}: {name}", file=sys.stderr)
            write_record(folder, record)
            with closing(run_cases(settings, stores[name], contenders)) as counts:
                show_progress(counts, title="Measuring", unit="case")
            record.bandwidths.append(read_bandwidth())
        write_record(folder, replace(record, finished=datetime.date.today().isoformat()))


def _start(plan: Plan, folder: Path, stack: ExitStack) -> list[Contender]:
    ModelSource(model_name(plan.suite.size)).weights()  # The peers are offline, and find it in the hub's cache.
    for launch in plan.launches:
        stack.enter_context(serving(launch, folder))
    fullest = max(plan.runs.values(), key=lambda settings: (len(settings.names), settings.concurrencies))
    return start_contenders(fullest, stack)


def _terms(plan: Plan, source: str | None) -> Terms:
    peers = {
        launch.rival.name: PeerRecord(
            engine=launch.rival.engine,
            version=launch.version,
            command=launch.shown(),
            speculative=bool(launch.rival.speculation),
            batches=launch.rival.batches,
        )
        for launch in plan.launches
    }
    return Terms(
        model=model_name(plan.suite.size),
        quantize=plan.suite.quantize,
        source=source,
        runs=list(plan.runs),
        peers=peers,
        missing=plan.missing,
    )


def _open_record(terms: Terms, folder: Path) -> Record:
    record = read_record(folder) or Record(terms=terms, commit=_commit(), bandwidths=[])
    if changed := [name for name, value in vars(terms).items() if value != getattr(record.terms, name)]:
        raise ForedraftError(f"{folder} holds a run with other {', '.join(changed)}; give --fresh to replace it")
    return record


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=Path(__file__).parent, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
