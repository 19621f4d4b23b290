"""A block drafter's files, and whether they suit a target."""

import logging
import math
from typing import TYPE_CHECKING, ClassVar

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import CALIBRATION_WEIGHTS, CONFIG, SECOND, is_flex_drafter, is_trained_drafter
from foredraft.checkpoints.safetensors import Checkpoint, PackedCheckpoint
from foredraft.drafters.block.dflash.config import BlockConfig, parse_block_config
from foredraft.drafters.block.dflash.head_weights import PREDECESSORS, SUCCESSORS, confidence_shapes
from foredraft.drafters.block.dflash.layouts import GGUF_ARCHITECTURE
from foredraft.drafters.block.dflash.tensors import tensor_shapes
from foredraft.drafters.loading.draft_vocab import D2T
from foredraft.drafters.loading.trainable import TrainableSource
from foredraft.drafters.loading.trained import check_tensors
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.ops.dtype import Tensor

if TYPE_CHECKING:
    from foredraft.checkpoints.gguf.file import GgufFile

_OPTIONAL_TENSORS = {"embed_tokens.weight", "lm_head.weight", D2T, "t2d"}
# DFlash2's two codebooks are published without ".weight", and Muse Glimmer's drafter has names of its own.
_USUAL_NAMES = {
    **{name: f"{name}.weight" for name in (PREDECESSORS, SUCCESSORS)},
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
}


class _Safetensors(PackedCheckpoint):
    def __init__(self, files: ModelFiles, config: BlockConfig) -> None:
        super().__init__(files.name, files.weight_paths([CALIBRATION_WEIGHTS] if config.calibration_size else []))
        self._entries = {_USUAL_NAMES.get(name, name): entry for name, entry in self._entries.items()}


class BlockSource(TrainableSource[BlockConfig]):
    kind: ClassVar[str] = "a block drafter"
    gguf_architecture = GGUF_ARCHITECTURE

    def __init__(self, files: ModelFiles, gguf: "GgufFile | None" = None) -> None:
        super().__init__(files, gguf)
        if "mask_embedding.pt" in files.names:
            raise ForedraftError(f"{self.name} has a mask_embedding.pt, which is a pickle; use another drafter.")

    @property
    def parameter_count(self) -> int:
        """An upper bound. It counts a whole output head, and an embedding for the layouts that usually store one."""
        decoder, tables = self.config.decoder, 1 if "dflash_config" in self.files.json else 2
        own = sum(map(math.prod, tensor_shapes(self.config).values()))
        return own + tables * decoder.vocab_size * decoder.hidden_size

    @property
    def untrainable(self) -> str | None:
        """What keeps `foredraft train --init` from starting with this drafter, if anything does."""
        return self.config.variant or (None if "dflash_config" in self.files.json else "another layout than DFlash's")

    def second(self) -> "BlockSource | None":
        """D²SD's variable-prefix drafter, if it was trained with this one."""
        return BlockSource(self.files.part(SECOND)) if (self.files.folder / SECOND / CONFIG).is_file() else None

    def check_shape(self, target: ModelSource, tokenizer: str) -> None:
        super().check_shape(target, tokenizer)
        config, vocabulary = self.config, target.config.vocab_size
        reads_tokens = config.markov_rank or config.selector
        for misfit, what in (
            (config.mask_token >= vocabulary, "a mask_token_id beyond the vocabulary"),
            (max(config.aux_hidden_layers) >= len(target.config.layers), "target_layer_ids beyond the layers"),
            (reads_tokens and config.decoder.vocab_size != vocabulary, "another vocab_size than that"),
        ):
            if misfit:
                raise ForedraftError(f"{self.name} has {what} of {target.name}; use the model that it was made for.")

    def check_weights(self, target: ModelSource) -> None:
        if (made_for := self.config.target) and not made_for.has_weights_of(target):
            logging.getLogger("foredraft").warning(
                "%s was trained for %s, and %s has other weights. The text is unaffected, but fewer drafts may be "
                "accepted; `foredraft train --init` adapts a drafter.",
                *(self.name, made_for.name, target.name),
            )

    def weights(self) -> Checkpoint:
        """Download and open the weights, and refuse them if a tensor is missing or belongs to another variant."""
        checkpoint = self._open_weights()
        shapes = tensor_shapes(self.config) | confidence_shapes(self.config, checkpoint)
        self._refuse_unknown(
            checkpoint.names() - shapes.keys() - _OPTIONAL_TENSORS,
            "which belongs to a variant that is not supported; use a standard DFlash, DFlash2 or DSpark drafter",
        )
        check_tensors(checkpoint, shapes)
        return checkpoint

    def tensors(self) -> dict[str, Tensor]:
        checkpoint = self.weights()
        return {name: checkpoint.read(name, shape) for name, shape in tensor_shapes(self.config).items()}

    @staticmethod
    def _recognises(config: Json) -> bool:
        return is_trained_drafter(config) and not is_flex_drafter(config)

    def _parse(self, config: Json) -> BlockConfig:
        return parse_block_config(config)

    def _read_gguf(self, file: "GgufFile") -> tuple[BlockConfig, Checkpoint]:
        from foredraft.drafters.block.dflash.gguf import read_block_gguf

        return read_block_gguf(self.name, file)

    def _open_safetensors(self) -> Checkpoint:
        return _Safetensors(self.files, self.config)
