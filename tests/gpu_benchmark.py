"""Rehearses `make bench-gpu` on tiny models, in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


class Rehearsal:
    """Its runs share one folder of results."""

    def __init__(self, folder, device):
        self.folder = folder
        self.command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--device", device, "--out", folder]

    def __call__(self, *arguments, status=0):
        run = subprocess.run([*self.command, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
        self.report, self.notices = run.stdout, run.stderr
        assert run.returncode == status, self.notices
        return self

    def outcomes(self):
        return [json.loads(line) for line in (self.folder / "outcomes.jsonl").read_text().splitlines()]

    def figures(self):
        return {outcome["case"]: outcome["figures"] for outcome in self.outcomes()}

    def row(self, title):
        """The other cells of the report's first row that has this title."""
        rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in self.report.splitlines())
        return next(cells[1:] for cells in rows if cells[:1] == [title])
