"""A FlexDraft drafter's files, and whether they suit a target."""

import math
import re
from typing import ClassVar, Self

import torch

from foredraft.checkpoints.files import is_flex_drafter
from foredraft.checkpoints.safetensors import Checkpoint, PackedCheckpoint
from foredraft.drafters.flexdraft.config import FlexConfig, parse_flex_config
from foredraft.drafters.trained import TrainedSource
from foredraft.errors import ForedraftError
from foredraft.models.config import ModelConfig
from foredraft.models.source import ModelFiles, ModelSource

MASK, MIX, CORRECT = "mask_embedding", "anchor_bias_mlp.0", "anchor_bias_mlp.2"

_UNUSED = re.compile(r"(layers\.\d+\.(mlp\.\w+|\w+_layernorm)|norm)\.weight")  # stored by the authors, and never read


class FlexSource(TrainedSource[FlexConfig]):
    kind: ClassVar[str] = "a FlexDraft drafter"

    def __init__(self, files: ModelFiles) -> None:
        super().__init__(files, parse_flex_config)

    @classmethod
    def open(cls, files: ModelFiles) -> Self | None:
        return cls(files) if is_flex_drafter(files.json) else None

    def parameter_count(self, target: ModelConfig) -> int:
        """An upper bound, which counts a whole output head copied from the target."""
        return sum(map(math.prod, tensor_shapes(self.config, target).values())) + target.vocab_size * target.hidden_size

    def check_weights(self, target: ModelSource) -> None:
        """Refuse even a fine-tune of the original target, because the drafter runs on the target's own weights."""
        self.weights(target.config)
        if (made_for := self.config.target) and not made_for.has_weights_of(target):
            raise ForedraftError(
                f"{self.name} was made for {made_for.name}, and {target.name} has other weights; use that model, or "
                "adapt the drafter to this one with `foredraft train --method flexdraft --init`."
            )

    def weights(self, target: ModelConfig) -> Checkpoint:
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

    def tensors(self, target: ModelConfig) -> dict[str, torch.Tensor]:
        checkpoint = self.weights(target)
        return {name: checkpoint.read(name, shape) for name, shape in tensor_shapes(self.config, target).items()}


def tensor_shapes(config: FlexConfig, target: ModelConfig) -> dict[str, list[int]]:
    """The published layout. A layer's projectors have the shapes of the target's."""
    hidden, queries, keys = target.hidden_size, target.heads * target.head_dim, target.kv_heads * target.head_dim
    layer = {"o_proj.weight": [hidden, queries]} | ({"o_proj.bias": [hidden]} if target.out_bias else {})
    for name, size in (("q", queries), ("k", keys), ("v", keys)):
        layer |= {f"{name}_proj.weight": [size, hidden]} | ({f"{name}_proj.bias": [size]} if target.qkv_bias else {})
    if target.qk_norm:
        layer |= {"q_norm.weight": [target.head_dim], "k_norm.weight": [target.head_dim]}
    shapes = {MASK: [config.block_size, hidden] if config.mask_per_slot else [hidden]}
    shapes |= {f"layers.{i}.self_attn.{name}": shape for i in range(config.layers) for name, shape in layer.items()}
    if rank := config.rank:
        outputs = hidden if config.through_head else target.vocab_size
        shapes |= {f"{MIX}.weight": [rank, 2 * hidden], f"{MIX}.bias": [rank]}
        shapes |= {f"{CORRECT}.weight": [outputs, rank], f"{CORRECT}.bias": [outputs]}
    return shapes
