"""Refills the generated parts of the results page, and leaves its prose alone.

A part lies between `<!-- KIND SUITE... -->` and `<!-- end -->`. KIND is a key of `_PARTS`.
"""

import re
import sys
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from benchmarks.results.suites import SPECULATIVE, Record, read_record
from foredraft.bench.cells import markdown_table, number, ratio, same_text, speed
from foredraft.bench.store import CASES, Case, read_run
from foredraft.bench.summary import Row, summarise
from foredraft.data.files import write_bytes
from foredraft.data.journal import Journal
from foredraft.errors import ForedraftError

_PART = re.compile(r"(<!-- (\w+) ([\w .-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SPEED_HEADER = ("", "Decode, tokens/s", "Ratio", "Prefill, tokens/s", "Ratio", "Tokens a step", "Same text")


class Measured:
    """One finished run of a suite, which has one temperature and one concurrency."""

    def __init__(self, folder: Path, record: Record) -> None:
        self.suite, self.record, self.peers = folder.parent.name, record, record.terms["peers"]
        self.run, self._cases = read_run(folder), Journal(folder / CASES, Case).records
        self.summary = summarise(self.run, self._cases, next(iter(self.run.contenders)))
        self.temperature, [self.concurrency] = self.run.settings["temperature"], self.run.settings["concurrencies"]
        self.pass_bytes = self.run.contenders[self.summary.baseline].get("pass_bytes")

    def rows(self, baseline: str | None = None) -> dict[str, Row]:
        summary = summarise(self.run, self._cases, baseline) if baseline else self.summary
        return {row.contender: row for row in summary.rows}

    def limit(self) -> float:
        """Return the tokens a second of plain decoding, if reading the weights were its only cost."""
        return max(self.record.bandwidths) / self.pass_bytes


def read_finished(folder: Path) -> list[Measured]:
    """Return a suite's runs, or none if it has not finished."""
    record = read_record(folder)
    return [Measured(folder / name, record) for name in record.terms["runs"]] if record and record.finished else []


def refill(out: Path, template: Path, page: Path) -> None:
    """Write `template` to `page`, with each part refilled if all the suites that it names have finished in `out`."""
    suites = {folder.name: runs for folder in out.glob("*/") if (runs := read_finished(folder))}
    if not suites:
        raise ForedraftError(f"no suite has finished in {out}, so {page} is left as it was")

    def refilled(part: re.Match[str]) -> str:
        opening, kind, names, ending = part.groups()
        if unfinished := [name for name in names.split() if name not in suites]:
            print(f"The {kind} of {names} is left as it was, since {unfinished[0]} has not finished", file=sys.stderr)
            return part[0]
        runs = [run for name in names.split() for run in suites[name]]
        return f"{opening}{_PARTS[kind](runs)}\n{ending}"

    write_bytes(page, _PART.sub(refilled, template.read_text("utf-8")).encode())


def speeds(runs: Sequence[Measured]) -> str:
    """Tabulate one run. Ratios are to the fastest peer, or else the first contender."""
    [run] = runs
    rows = run.rows()
    rivals = run.peers or list(rows)[:1]
    cells = {name: [name] for name in rows}
    for figure in ("decode", "prompt"):
        rates = {name: found.tokens_per_second.value for name in rivals if (found := getattr(rows[name], figure))}
        best = max(rates, key=rates.get, default=None)
        for name, row in run.rows(best).items():
            rate = speed(getattr(row, figure), spread=False)
            cells[name] += [f"**{rate}**" if name == best else rate, ratio(getattr(row, figure))]
    for name, row in rows.items():
        plain = name.removesuffix(SPECULATIVE) if name in run.peers else "plain"
        same = same_text(run.rows(plain)[name]) if plain in rows and plain != name else ""
        cells[name] += [number(row.tokens_per_step), same]
    return f"{markdown_table(_SPEED_HEADER, cells.values())}\n\n{_caption(runs)}"


def _loads(runs: Sequence[Measured]) -> str:
    """Tabulate each temperature, with a column for each concurrency. Ratios are to the first contender."""
    tables = []
    for temperature, group in groupby(runs, lambda run: run.temperature):
        columns, cells = list(group), []
        for name in columns[0].run.contenders:
            rows, peer = [run.rows()[name] for run in columns], columns[0].peers.get(name)
            queues = peer and not peer["batches"]  # Its queue hides its decoding speed under load.
            figures = [None if queues and row.concurrency > 1 else row.decode for row in rows]
            figures += [row.throughput for row in rows]
            both = [f"{speed(each, spread=False)} ({ratio(each, spread=False)})" if each else "" for each in figures]
            same = "" if peer and temperature else same_text(*rows)
            cells.append([name, *both, number(rows[0].tokens_per_step), same])
        titles = [f"{figure}, {run.concurrency}" for figure in ("Decode", "Throughput") for run in columns]
        tables.append(markdown_table([f"Temperature {temperature:g}", *titles, "Tokens a step", "Same text"], cells))
    return "\n\n".join([*tables, _caption(runs)])


def _limits(runs: Sequence[Measured]) -> str:
    def cells(run: Measured) -> list[str]:
        shares = [f"{run.rows()[name].decode.tokens_per_second.value / run.limit():.0%}" for name in ("plain", "auto")]
        sizes = f"{max(run.record.bandwidths) / 1e9:.1f}", f"{run.pass_bytes / 1e9:.2f}"
        return [run.suite, *sizes, f"{run.limit():.1f}", *shares]

    header = "Suite", "Read bandwidth, GB/s", "A pass reads, GB", "Limit, tokens/s", "plain reaches", "auto reaches"
    return markdown_table(header, map(cells, runs))


def _commands(runs: Sequence[Measured]) -> str:
    peers = runs[0].peers.items()
    lines = [f"# {runs[0].suite}: {name} (version: {peer['version']})\n{peer['command']}" for name, peer in peers]
    return "\n".join(["```sh", *lines, "```"]) if lines else ""


def _caption(runs: Sequence[Measured]) -> str:
    first, terms = runs[0], runs[0].record.terms
    replies = ", ".join(
        dict.fromkeys(f"{run.summary.rows[0].replies} at concurrency {run.concurrency}" for run in runs)
    )
    backend = first.run.contenders[first.summary.baseline].get("backend", "peers only")
    missing = terms["missing"]  # A peer's two ways are left out together, and for the same reason.
    lines = [
        f"*Suite `{first.suite}`: {terms['model'].split('/')[-1]}, {terms['source'] or 'built-in prompts'}. Replies of "
        f"up to {first.run.settings['max_tokens']} tokens: {replies}.",
        f"{first.run.machine['processor']}, {backend}. Commit {first.record.commit}, {first.record.finished}.*",
        *dict.fromkeys(f"{name.removesuffix(SPECULATIVE)} is left out: {why}." for name, why in missing.items()),
        *dict.fromkeys(note for run in runs for note in run.summary.notes),
    ]
    return "\n".join(lines)


_PARTS = {"speeds": speeds, "loads": _loads, "limits": _limits, "commands": _commands}
