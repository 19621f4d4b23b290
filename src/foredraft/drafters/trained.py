"""What the files of all drafters that were made for one target have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.files import SHORTLIST, read_json
from foredraft.drafters.identity import Identity
from foredraft.errors import ForedraftError
from foredraft.models.config import Json
from foredraft.models.source import ModelFiles, ModelSource


class TrainedConfig(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def target_layers(self) -> int: ...
    @property
    def block_size(self) -> int: ...
    @property
    def target(self) -> Identity | None: ...


_Config = TypeVar("_Config", bound=TrainedConfig, covariant=True)


class TrainedSource(ABC, Generic[_Config]):
    """A drafter of a variant that is known to be supported. As with `ModelSource`, its weights come later."""

    def __init__(self, files: ModelFiles, parse: Callable[[Json], _Config]) -> None:
        self.name = files.name
        self.files = files
        try:
            self.config = parse(files.json)
        except ForedraftError as error:
            raise ForedraftError(f"{self.name}: {error}") from error

    @abstractmethod
    def check_weights(self, target: ModelSource) -> None:
        """Whether the target has the weights that it was trained for."""

    def check_shape(self, target: ModelSource, tokenizer: str) -> None:
        if self.config.target:
            self.config.target.check_shape(self.name, target, tokenizer)
        for field, ours, theirs in (
            ("hidden_size", self.config.hidden_size, target.config.hidden_size),
            ("num_hidden_layers", self.config.target_layers, target.config.layers),
        ):
            if ours != theirs:
                raise ForedraftError(
                    f"{self.name} needs a target whose {field} is {ours}, and that of {target.name} is {theirs}; use "
                    "the model that it was made for, or make a drafter for this one with `foredraft train`."
                )

    def draft_vocab(self, vocabulary: int) -> NDArray[np.int64] | None:
        """The tokens worth guessing, if the checkpoint lists them. The target's head is cut down to these."""
        if not (path := self.files.folder / SHORTLIST).is_file():
            return None
        tokens = read_json(path).get("tokens")
        if (
            not isinstance(tokens, list)
            or not tokens
            or not all(type(t) is int and 0 <= t < vocabulary for t in tokens)
        ):
            raise ForedraftError(f"{path} does not list token ids; delete it to draft from the whole vocabulary.")
        return np.unique(np.array(tokens, np.int64))
