"""The file of `generate --out`: JSON Lines in the order of the prompts, from which a killed run resumes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from pathlib import Path

from foredraft.cli.batch import Answer, json_line
from foredraft.cli.terminal import notify
from foredraft.data.files import locked
from foredraft.data.lines import Line, LineFile
from foredraft.data.prompts import Row
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.params import SamplingParams, with_defaults
from foredraft.runtime.config import RuntimeConfig
from foredraft.runtime.identity import chosen_device, digest, identify
from foredraft.sampling.sampler import is_greedy

FORMAT = 1


class OutFile:
    """Each line has a `key`, a hash of its prompt and the command's settings, and a `run`, a hash of its identity."""

    def __init__(self, file: LineFile, config: RuntimeConfig, params: SamplingParams, layout: list[object]) -> None:
        """`layout` holds the settings that turn a prompt into tokens."""
        self._file, self._config, self._params = file, config, params
        fields = asdict(params)
        if params.thinking_token_budget is None:  # Stored hashes were made before there was such a field.
            del fields["thinking_token_budget"]
        self._settings = digest([config.model, config.quantize, fields, *layout])
        self._run: str | None = None
        self.is_from_0_1 = False
        """Whether release 0.1 began the file. It wrote no `run`, and had no everyday sampling defaults."""

    def resume(self, rows: Iterable[Row]) -> int:
        """Return how many of the prompts are answered. What a kill left of the next one's lines will be replaced."""
        lines, done = self._file.read(), 0
        for row in rows:
            own = list(islice(lines, wanted := self._params.n * len(row.prompt.turns)))
            for line in own:
                self._check(line, done, row)
            if len(own) < wanted:
                break
            self._file.keep(own[-1])
            done += 1
        if extra := next(lines, None):
            raise self._refusal(extra, "answers none of these prompts")
        if self.is_from_0_1:
            notify(
                f"note: an earlier release began {self._file.path} and recorded no weights, context or device; "
                "it keeps that release's sampling defaults"
            )
        return done

    def begin(self, device: str) -> None:
        """Fix the identity of the lines to come, now that the model is loaded on this device."""
        if self._run not in (None, run := self._identify(device)):
            raise ForedraftError(f"{self._file.path} was begun on another kind of device; choose another --out")
        self._run = run

    def add(self, answer: Answer) -> None:
        head = {"format": FORMAT, "key": self._key(answer.row), "run": self._run}
        self._file.append(json_line(head | record) for record in answer.records())

    def _key(self, row: Row) -> str:
        return digest([self._settings, row.prompt])

    def _identify(self, device: str) -> str:
        return digest(identify(self._config, self._params.smc, device))

    def _check(self, line: Line, prompt: int, row: Row) -> None:
        fields = line.fields
        if not fields.keys() >= {"prompt", "key", "exact"}:
            raise self._file.foreign(line.number)
        if (fields["prompt"], fields["key"]) != (prompt, self._key(row)):
            raise self._refusal(line, "has another prompt or other settings")
        if "run" in fields:
            self._run = self._run or self._identify(chosen_device(self._config))
            is_same = fields["run"] == self._run
        else:
            self.is_from_0_1 = True
            is_same = fields["exact"] == self._is_exact and self._config.kv_cache_dtype != "int8"
        if not is_same:
            raise self._refusal(line, "has other settings: its weights, method, context, KV cache or device differ")

    @cached_property
    def _is_exact(self) -> bool:
        """A greedy request is decoded exactly under any method."""
        params = with_defaults(self._params, ModelSource(self._config.model).config.sampling_defaults)
        return is_greedy(params) or not (params.speculate and self._config.chosen_method().smc(params.smc))

    def _refusal(self, line: Line, problem: str) -> ForedraftError:
        return ForedraftError(f"{self._file.path}, line {line.number} {problem}; choose another --out")


@contextmanager
def open_out(path: Path, config: RuntimeConfig, params: SamplingParams, layout: list[object]) -> Iterator[OutFile]:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise ForedraftError(f"--out writes JSON Lines; name it {path.with_suffix('.jsonl')}")
    file = LineFile(path, f'{{"format": {FORMAT}, "key": "', FORMAT)
    with locked(path, is_file=True):
        yield OutFile(file, config, params, layout)
