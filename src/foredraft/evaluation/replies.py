"""The replies of an evaluation, in a file that only grows. Each is filed under all that decides its text."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from foredraft.bench.codec import to_json
from foredraft.bench.store import Journal, results_folder
from foredraft.data.prompts import Message

FORMAT = 1
REPLIES = "replies.jsonl"


@dataclass(frozen=True, kw_only=True)
class Question:
    messages: list[Message]
    opening: str
    """What the reply is made to begin with."""
    stop: list[str]


@dataclass(frozen=True, kw_only=True)
class Reply:
    format: int = FORMAT
    key: str
    contender: str
    task: str
    question: int
    """These three are for people who read the file."""
    text: str
    cut: bool
    """At the length limit."""
    exact: bool
    tokens: int
    steps: int
    decode_seconds: float
    timed_on: str | None
    """The machine, if the reply had it to itself."""
    effective_sample_size: float | None
    resampling_rate: float | None
    collapses: int


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(to_json(parts).encode()).hexdigest()[:24]


class Replies:
    def __init__(self, folder: Path) -> None:
        self._journal = Journal(folder / REPLIES, Reply, FORMAT)
        self.by_key = {reply.key: reply for reply in self._journal.read()}

    def add(self, reply: Reply) -> None:
        self._journal.add(reply)
        self.by_key[reply.key] = reply


@contextmanager
def open_replies(folder: Path) -> Iterator[Replies]:
    with results_folder(folder):
        yield Replies(folder)
