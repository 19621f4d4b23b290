"""Answers a file of prompts in memory that does not grow with their number, and resumes a run that was killed."""

import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from foredraft.cli.replies import Settings, settings_in_use
from foredraft.data.prompts import Message, Prompt, Row
from foredraft.errors import ForedraftError
from foredraft.params import SamplingParams
from foredraft.results import Result

if TYPE_CHECKING:
    from foredraft.runtime.core import Runtime

_AHEAD = 4  # This many batches of prompts may be begun while an earlier one is still being answered.


@dataclass(frozen=True)
class Answer:
    number: int
    row: Row
    turns: list[list[Result]]
    """The samples of each turn."""
    settings: Settings

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the JSON of each sample. The fields of the prompt's record are kept under `input`."""
        carried = {"input": self.row.record} if isinstance(self.row.record, dict) else {}
        carried["settings"] = self.settings
        for turn, samples in enumerate(self.turns):
            yield from ({"prompt": self.number, "turn": turn, **asdict(result), **carried} for result in samples)


@dataclass(frozen=True)
class Job:
    """The model and the settings with which every prompt is answered."""

    runtime: "Runtime"
    params: SamplingParams
    raw: bool
    template: dict[str, Any]

    def input(self, prompt: Prompt, replies: Sequence[str] = ()) -> str | list[Message]:
        return prompt.turns[0] if self.raw else prompt.conversation(replies)

    def check(self, number: int, row: Row) -> None:
        try:
            self.runtime.encode(self.input(row.prompt), **self.template)
        except ForedraftError as error:
            raise ForedraftError(f"prompt {number + 1}: {error}") from None

    def answer(self, number: int, row: Row) -> Answer:
        """A later turn follows the first sample of the one before."""
        turns: list[list[Result]] = []
        for _ in row.prompt.turns:
            request = self.input(row.prompt, [samples[0].text for samples in turns])
            try:
                if isinstance(request, str):
                    turns.append(self.runtime.generate(request, self.params))
                else:
                    turns.append(self.runtime.chat(request, self.params, **self.template))
            except ForedraftError as error:
                raise ForedraftError(f"prompt {number + 1}, turn {len(turns) + 1}: {error}") from None
        return Answer(number, row, turns, settings_in_use(self.runtime, self.params))

    def answer_all(self, rows: Callable[[], Iterable[Row]], first: int) -> Generator[Answer, None, None]:
        """Check the prompts from `first` on. Then keep the engine's batch full, and yield their answers in order."""
        for numbered in islice(enumerate(rows()), first, None):
            self.check(*numbered)
        concurrency = self.runtime.max_batch
        pool, begun = ThreadPoolExecutor(concurrency), deque[Future[Answer]]()
        try:
            for numbered in islice(enumerate(rows()), first, None):
                begun.append(pool.submit(self.answer, *numbered))
                if len(begun) > _AHEAD * concurrency:
                    yield begun.popleft().result()
            while begun:
                yield begun.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Closing the runtime ends the requests that are running.


def json_line(record: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so such a number becomes null."""
    return json.dumps(json.loads(json.dumps(record), parse_constant=lambda _: None))
