"""A FlexDraft drafter's files, and whether they suit a target."""

import re
from typing import ClassVar, Self

from foredraft.checkpoints.files import is_flex_drafter
from foredraft.checkpoints.safetensors import Checkpoint, PackedCheckpoint
from foredraft.drafters.block.flexdraft.config import FlexConfig, parse_flex_config
from foredraft.drafters.block.flexdraft.tensors import tensor_shapes
from foredraft.drafters.loading.trained import TrainedSource
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.ops.dtype import Tensor

_UNUSED = re.compile(r"(layers\.\d+\.(mlp\.\w+|\w+_layernorm)|norm)\.weight")  # stored by the authors, and never read


class FlexSource(TrainedSource[FlexConfig]):
    kind: ClassVar[str] = "a FlexDraft drafter"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, parse_flex_config)

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        return cls(files) if is_flex_drafter(files.json) else None

    def check_weights(self, target: ModelSource) -> None:
        """Refuse even a fine-tune of the original target, because the drafter runs on the target's own weights."""
        self.weights(target.config)
        if (made_for := self.config.target) and not made_for.has_weights_of(target):
            raise ForedraftError(
                f"{self.name} was made for {made_for.name}, and {target.name} has other weights; use that model, or "
                "adapt the drafter to this one with `foredraft train --method flexdraft --init`."
            )

    def weights(self, target: ModelSpec) -> Checkpoint:
        """Download and open the weights, and refuse them if a tensor is missing or would be wrongly ignored."""
        checkpoint, shapes = PackedCheckpoint(self.name, self.files.weight_paths()), tensor_shapes(self.config, target)
        if unknown := sorted(name for name in checkpoint.names() - shapes.keys() if not _UNUSED.fullmatch(name)):
            raise ForedraftError(
                f"{self.name} has the tensor {unknown[0]}, for which its config and this target have no use; use the "
                "model that it was made for, and the config.json that was saved with it."
            )
        for name, shape in shapes.items():
            checkpoint.check(name, shape)
        return checkpoint

    def tensors(self, target: ModelSpec) -> dict[str, Tensor]:
        checkpoint = self.weights(target)
        return {name: checkpoint.read(name, shape) for name, shape in tensor_shapes(self.config, target).items()}
