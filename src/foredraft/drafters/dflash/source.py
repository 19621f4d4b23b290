"""A block drafter's files, and whether they suit a target."""

import logging
import math
from typing import ClassVar, Self

from foredraft.checkpoints.files import CONFIG, SECOND, is_flex_drafter, is_trained_drafter
from foredraft.checkpoints.safetensors import Checkpoint, PackedCheckpoint
from foredraft.drafters.dflash.config import BlockConfig, parse_block_config
from foredraft.drafters.dflash.tensors import tensor_shapes
from foredraft.drafters.trained import TrainedSource
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.ops.dtype import Tensor

_OPTIONAL_TENSORS = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")


class BlockSource(TrainedSource[BlockConfig]):
    kind: ClassVar[str] = "a block drafter"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, parse_block_config)
        if "mask_embedding.pt" in files.names:
            raise ForedraftError(f"{self.name} has a mask_embedding.pt, which is a pickle; use another drafter.")

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        return cls(files) if is_trained_drafter(files.json) and not is_flex_drafter(files.json) else None

    @property
    def parameter_count(self) -> int:
        """An upper bound, which counts a whole output head copied from the target."""
        decoder = self.config.decoder
        return sum(map(math.prod, tensor_shapes(self.config).values())) + decoder.vocab_size * decoder.hidden_size

    def second(self) -> "BlockSource | None":
        """D²SD's variable-prefix drafter, if it was trained with this one."""
        return BlockSource(self.files.part(SECOND)) if (self.files.folder / SECOND / CONFIG).is_file() else None

    def check_shape(self, target: ModelSource, tokenizer: str) -> None:
        super().check_shape(target, tokenizer)
        if self.config.mask_token >= target.config.vocab_size:
            raise ForedraftError(
                f"{self.name} has a mask_token_id beyond the vocabulary of {target.name}; use the model that it was "
                "made for."
            )

    def check_weights(self, target: ModelSource) -> None:
        if (made_for := self.config.target) and not made_for.has_weights_of(target):
            logging.getLogger("foredraft").warning(
                "%s was trained for %s, and %s has other weights. The text is unaffected, but fewer drafts may be "
                "accepted; `foredraft train --init` adapts a drafter.",
                *(self.name, made_for.name, target.name),
            )

    def weights(self) -> Checkpoint:
        """Download and open the weights, and refuse them if a tensor is missing or belongs to another variant."""
        checkpoint, shapes = PackedCheckpoint(self.name, self.files.weight_paths()), tensor_shapes(self.config)
        if unknown := sorted(checkpoint.names() - shapes.keys() - set(_OPTIONAL_TENSORS)):
            raise ForedraftError(
                f"{self.name} has the tensor {unknown[0]}, which belongs to a variant that is not supported; use a "
                "plain DFlash drafter."
            )
        for name, shape in shapes.items():
            checkpoint.check(name, shape)
        return checkpoint

    def tensors(self) -> dict[str, Tensor]:
        checkpoint = self.weights()
        return {name: checkpoint.read(name, shape) for name, shape in tensor_shapes(self.config).items()}
