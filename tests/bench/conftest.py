import json
from contextlib import ExitStack

import pytest
from bench.mock_peer import serving

from foredraft.cli import run


@pytest.fixture
def serve():
    """Starts a mock peer with the given attributes."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(serving(**settings))


@pytest.fixture
def prompt_file(tmp_path):
    records = [
        {"category": "short", "turns": ["one two three"]},
        {"category": "turns", "turns": ["red green", "blue black white"]},
        {"category": "long", "turns": ["a b c d e f g h i j k l"]},
    ]
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps(records))
    return path


class Bench:
    """Runs the command in this process, on the prompt file and with one results folder."""

    def __init__(self, prompts, folder, capsys):
        self.folder = folder
        self.command = ["bench", "--prompts", str(prompts), "--out", str(folder)]
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        returned = run([*self.command, *map(str, arguments)])
        self.out, self.err = self._capsys.readouterr()
        assert returned == status, self.err
        return self

    def summary(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def error(self, *arguments):
        last = self(*arguments, status=1).err.splitlines()[-1]
        assert last.startswith("error: ")
        return last

    def cases(self):
        return [json.loads(line) for line in (self.folder / "cases.jsonl").read_text().splitlines()]


@pytest.fixture
def bench(prompt_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("foredraft.bench.plots.draw_summary", lambda summary: b"")  # a second each; test_plot.py draws
    return Bench(prompt_file, tmp_path / "results", capsys)
