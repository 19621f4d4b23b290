"""A FlexDraft drafter's files, and whether they suit a target."""

import re
from typing import ClassVar

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import is_flex_drafter
from foredraft.checkpoints.safetensors import Checkpoint, PackedCheckpoint
from foredraft.drafters.block.flexdraft.config import FlexConfig, parse_flex_config
from foredraft.drafters.block.flexdraft.tensors import tensor_shapes
from foredraft.drafters.loading.trainable import TrainableSource
from foredraft.drafters.loading.trained import check_tensors
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.ops.dtype import Tensor

_UNUSED = re.compile(r"(layers\.\d+\.(mlp\.\w+|\w+_layernorm)|norm)\.weight")  # stored by the authors, and never read


class FlexSource(TrainableSource[FlexConfig]):
    kind: ClassVar[str] = "a FlexDraft drafter"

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
        checkpoint, shapes = self._open_weights(), tensor_shapes(self.config, target)
        self._refuse_unknown(
            {name for name in checkpoint.names() - shapes.keys() if not _UNUSED.fullmatch(name)},
            "for which its config and this target have no use; use the model that it was made for, and the "
            "config.json that was saved with it",
        )
        check_tensors(checkpoint, shapes)
        return checkpoint

    def tensors(self, target: ModelSpec) -> dict[str, Tensor]:
        checkpoint = self.weights(target)
        return {name: checkpoint.read(name, shape) for name, shape in tensor_shapes(self.config, target).items()}

    @staticmethod
    def _recognises(config: Json) -> bool:
        return is_flex_drafter(config)

    def _parse(self, config: Json) -> FlexConfig:
        return parse_flex_config(config)

    def _open_safetensors(self) -> Checkpoint:
        return PackedCheckpoint(self.name, self.files.weight_paths())
