"""The training data on disk: prompts with their replies, and for some or all of them the target's hidden states.

The corpus is a folder of safetensors shards, each written atomically. Memory holds a small `Entry` for each sample,
and 4 bytes for each token once its shard has been read. Hidden states stay on disk.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from foredraft.errors import ForedraftError
from foredraft.train.data.examples import is_held_out
from foredraft.train.files import write_tensors

TOKEN_BYTES = 4
_SHARD_PREFIX = "shard-"


@dataclass(frozen=True)
class Sample:
    """One prompt with its reply and the target's hidden states."""

    number: int
    """The index of its example in `Examples.items`."""
    tokens: torch.Tensor
    """[tokens]: the prompt, and from `reply_start` on the reply."""
    reply_start: int
    states: torch.Tensor
    """The hidden states, as bf16 [tokens - 1, layers * hidden]. The target never runs on a reply's last token.

    The width is 0 if no states were recorded.
    """
    looped: bool = False
    """True if the reply was cut where it fell into a loop. This field is not stored."""

    @property
    def nbytes(self) -> int:
        """The space that it takes in a shard."""
        return TOKEN_BYTES * len(self.tokens) + self.states.nbytes


@dataclass(frozen=True)
class Shard:
    """One file of the corpus. It holds the hidden states of all its samples, or of none."""

    path: Path
    has_states: bool

    @cached_property
    def tokens(self) -> torch.Tensor:
        """The tokens of all its samples, end to end."""
        with _open(self.path) as file:
            return torch.as_tensor(file.get_tensor("tokens")).clone()


@dataclass(frozen=True, slots=True)
class Entry:
    """The location of a sample. `first_token` and `first_state` are its offsets in the tensors of its shard."""

    shard: Shard
    number: int
    reply_start: int
    length: int
    first_token: int
    first_state: int

    @property
    def reply_length(self) -> int:
        return self.length - self.reply_start

    def tokens(self) -> torch.Tensor:
        return self.shard.tokens[self.first_token : self.first_token + self.length].long()

    def states(self, length: int) -> torch.Tensor:
        """Reads the stored hidden states of the first `length` tokens, as bf16 [length, layers * hidden]."""
        with _open(self.shard.path) as file:
            return torch.as_tensor(file.get_slice("states")[self.first_state : self.first_state + length]).clone()


class Corpus:
    """An index of the shards in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.entries: list[Entry] = []
        self.seconds = 0.0
        """The time spent generating the corpus, summed over all processes."""
        self.nbytes = 0
        for path in folder.glob(f"{_SHARD_PREFIX}*.safetensors"):
            self._index(path)
        self.entries.sort(key=lambda entry: entry.number)

    def split(self) -> tuple[list[Entry], list[Entry]]:
        """Returns the entries to train on and those held out. If either list would be empty, both are."""
        useful = [entry for entry in self.entries if entry.reply_length > 1]
        trained, held_out = ([e for e in useful if is_held_out(e.number) == held] for held in (False, True))
        return (trained, held_out) if trained and held_out else ([], [])

    def add(self, samples: Sequence[Sample], seconds: float) -> None:
        """Writes the samples, which took `seconds` to generate, as a new shard."""
        path = self.folder / f"{_SHARD_PREFIX}{samples[0].number:08}.safetensors"
        tensors = {
            "samples": torch.tensor([(sample.number, sample.reply_start, len(sample.tokens)) for sample in samples]),
            "tokens": torch.cat([sample.tokens for sample in samples]).int(),
        }
        if samples[0].states.shape[1]:
            tensors["states"] = torch.cat([sample.states for sample in samples])
        write_tensors(path, tensors, {"seconds": str(seconds)})
        self._index(path)

    def _index(self, path: Path) -> None:
        with _open(path) as file:
            self.seconds += float(file.metadata()["seconds"])
            self.nbytes += path.stat().st_size
            shard, first = Shard(path, "states" in file.keys()), 0  # noqa: SIM118
            for before, (number, reply_start, length) in enumerate(file.get_tensor("samples").tolist()):
                self.entries.append(Entry(shard, number, reply_start, length, first, first - before))
                first += length


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    """Opens a shard for a single read. Pages read through an open file would stay in memory until it is closed."""
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError, LookupError, TypeError, ValueError) as error:
        raise ForedraftError(f"{path} is damaged or missing; delete it and run the same command again.") from error
