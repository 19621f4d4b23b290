"""What the kinds of drafter that `foredraft train` makes have in common. They record their target's `Identity`."""

from abc import abstractmethod
from pathlib import Path
from typing import Protocol, Self, TypeVar

from foredraft.checkpoints.files import CONFIG
from foredraft.drafters.loading.identity import Identity
from foredraft.drafters.loading.protocol import Target
from foredraft.drafters.loading.settings import DraftSettings
from foredraft.drafters.loading.trained import TrainedSource
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource

BUNDLED = Path(__file__).parents[2] / "bundled"


class TrainableConfig(Protocol):
    @property
    def hidden_size(self) -> int: ...
    @property
    def target_layers(self) -> int | None: ...
    @property
    def block_size(self) -> int: ...
    @property
    def target(self) -> Identity | None: ...


_Config = TypeVar("_Config", bound=TrainableConfig, covariant=True)


class TrainableSource(TrainedSource[_Config]):
    _misfit_remedy = "use the model that it was made for, or make a drafter for this one with `foredraft train`"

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
        sizes = [
            ("hidden_size", self.config.hidden_size, target.config.hidden_size),
            ("num_hidden_layers", self.config.target_layers, len(target.config.layers)),
        ]
        self._check_sizes(target, sizes)
