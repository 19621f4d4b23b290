"""What the checkpoints of all drafters that were trained for one particular target have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import CONFIG, SHORTLIST, read_json
from foredraft.drafters.loading.identity import Identity
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.source import Target
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource

BUNDLED = Path(__file__).parents[2] / "bundled"


class TrainedConfig(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def target_layers(self) -> int | None: ...
    @property
    def block_size(self) -> int: ...
    @property
    def target(self) -> Identity | None: ...


_Config = TypeVar("_Config", bound=TrainedConfig, covariant=True)


class TrainedSource(ABC, Generic[_Config]):
    """A trained drafter whose config has been read and found to be supported. Its weights are downloaded later."""

    def __init__(self, files: ModelFiles, parse: Callable[[Json], _Config]) -> None:
        self.name = files.name
        self.files = files
        try:
            self.config = parse(files.json)
        except ForedraftError as error:
            raise ForedraftError(f"{self.name}: {error}") from error

    @classmethod
    @abstractmethod
    def open(cls, files: ModelFiles) -> Self | None:
        """The drafter in these files, or None if they hold another kind of model."""

    @classmethod
    def default_for(cls, target: Target) -> Self | None:
        """The drafter bundled with the package that was made for a model of this shape and tokenizer, if any."""
        for path in sorted(BUNDLED.glob(f"*/{CONFIG}")):
            source = cls.open(ModelFiles(path.parent))
            # Comparing widths first spares most targets the time to hash their tokenizer.
            if source is None or source.config.hidden_size != target.source.config.hidden_size:
                continue
            try:
                source.check_shape(target.source, target.tokenizer.digest)
            except ForedraftError:
                continue
            source.name = f"bundled {path.parent.name}"
            return source
        return None

    def check_depth(self, settings: DraftSettings) -> None:
        """Refuse a fixed draft depth that its blocks cannot reach. Prompt lookup can extend a shorter draft."""
        size = self.config.block_size
        if not (settings.adaptive or settings.lookup) and settings.max_depth >= size:
            raise ForedraftError(f"{self.name} was trained on shorter drafts; lower draft_tokens to {size - 1}.")

    @abstractmethod
    def check_weights(self, target: ModelSource) -> None:
        """Warn or raise if the target's weights are not those that the drafter was trained for."""

    def check_shape(self, target: ModelSource, tokenizer: str) -> None:
        """Refuse a target of another shape or vocabulary. `tokenizer` is the digest of the target's."""
        if self.config.target:
            self.config.target.check_shape(self.name, target, tokenizer)
        for field, ours, theirs in (
            ("hidden_size", self.config.hidden_size, target.config.hidden_size),
            ("num_hidden_layers", self.config.target_layers, len(target.config.layers)),
        ):
            if ours not in (None, theirs):
                raise ForedraftError(
                    f"{self.name} needs a target whose {field} is {ours}, and that of {target.name} is {theirs}; use "
                    "the model that it was made for, or make a drafter for this one with `foredraft train`."
                )

    def draft_vocab(self, vocabulary: int) -> NDArray[np.int64] | None:
        """The token ids that may be drafted, if the checkpoint lists them. Only their rows of the head are loaded."""
        if not (path := self.files.folder / SHORTLIST).is_file():
            return None
        tokens = read_json(path).get("tokens")
        if (
            not isinstance(tokens, list)
            or not tokens
            or not all(type(t) is int and 0 <= t < vocabulary for t in tokens)
        ):
            raise ForedraftError(f"{path} does not list token ids; delete it to draft from the whole vocabulary.")
        return np.array(sorted(set(tokens)), np.int64)  # np.unique would import numpy.ma, which slows start-up.
