"""A block drafter's files, and whether they suit a target."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.errors import ForedraftError
from foredraft.model.block_config import BlockConfig, parse_block_config
from foredraft.model.checkpoint import Checkpoint, PackedCheckpoint
from foredraft.model.files import CONFIG, SECOND, SHORTLIST, is_block_drafter, read_json
from foredraft.model.source import ModelFiles, ModelSource

BUNDLED = Path(__file__).parent.parent / "bundled"

_OPTIONAL_TENSORS = ("embed_tokens.weight", "lm_head.weight", "d2t", "t2d")


class BlockSource:
    """A drafter of a variant that is known to be supported. As with `ModelSource`, its weights come later."""

    def __init__(self, files: ModelFiles) -> None:
        self.name = files.name
        self.files = files
        try:
            self.config = parse_block_config(files.json)
        except ForedraftError as error:
            raise ForedraftError(f"{self.name}: {error}") from error
        if "mask_embedding.pt" in files.names:
            raise ForedraftError(f"{self.name} has a mask_embedding.pt, which is a pickle; use another drafter.")

    @property
    def parameter_count(self) -> int:
        """With a whole head, which is the most that it copies from the target."""
        decoder = self.config.decoder
        return sum(map(math.prod, tensor_shapes(self.config).values())) + decoder.vocab_size * decoder.hidden_size

    def second(self) -> "BlockSource | None":
        """D²SD's variable-prefix drafter, if it was trained with this one."""
        return BlockSource(self.files.part(SECOND)) if (self.files.folder / SECOND / CONFIG).is_file() else None

    def check_shape(self, target: ModelSource, tokenizer: str) -> None:
        if self.config.target:
            self.config.target.check_shape(self.name, target, tokenizer)
        for field, ours, theirs in (
            ("hidden_size", self.config.decoder.hidden_size, target.config.hidden_size),
            ("num_hidden_layers", self.config.target_layers, target.config.layers),
        ):
            if ours != theirs:
                raise ForedraftError(
                    f"{self.name} needs a target whose {field} is {ours}, and that of {target.name} is {theirs}; use "
                    "the model that it was made for, or make a drafter for this one with `foredraft train`."
                )
        if self.config.mask_token >= target.config.vocab_size:
            raise ForedraftError(
                f"{self.name} has a mask_token_id beyond the vocabulary of {target.name}; use the model that it was "
                "made for."
            )

    def weights(self) -> Checkpoint:
        """Every tensor that it needs is there, and none that it would have to ignore."""
        checkpoint, shapes = PackedCheckpoint(self.name, self.files.weight_paths()), tensor_shapes(self.config)
        if unknown := sorted(checkpoint.names() - shapes.keys() - set(_OPTIONAL_TENSORS)):
            raise ForedraftError(
                f"{self.name} has the tensor {unknown[0]}, which belongs to a variant that is not supported; use a "
                "plain DFlash drafter."
            )
        for name, shape in shapes.items():
            checkpoint.check(name, shape)
        return checkpoint

    def tensors(self) -> dict[str, torch.Tensor]:
        checkpoint = self.weights()
        return {name: checkpoint.read(name, shape) for name, shape in tensor_shapes(self.config).items()}

    def shortlist(self) -> NDArray[np.int64] | None:
        """The tokens worth guessing, if the checkpoint lists them. The target's head is cut down to these."""
        if not (path := self.files.folder / SHORTLIST).is_file():
            return None
        tokens, size = read_json(path).get("tokens"), self.config.decoder.vocab_size
        if not isinstance(tokens, list) or not tokens or not all(type(t) is int and 0 <= t < size for t in tokens):
            raise ForedraftError(f"{path} does not list token ids; delete it to draft from the whole vocabulary.")
        return np.unique(np.array(tokens, np.int64))


def open_drafter(name: str | os.PathLike[str]) -> BlockSource | ModelSource:
    files = ModelFiles(name)
    return BlockSource(files) if is_block_drafter(files.json) else ModelSource(files)


def find_bundled(target: ModelSource, tokenizer: Callable[[], str]) -> BlockSource | None:
    """The drafter in the package that was made for a model of this shape and tokenizer."""
    for path in sorted(BUNDLED.glob(f"*/{CONFIG}")):
        source = BlockSource(ModelFiles(path.parent))
        if source.config.decoder.hidden_size != target.config.hidden_size:  # spares most models the tokenizer's hash
            continue
        try:
            source.check_shape(target, tokenizer())
        except ForedraftError:
            continue
        source.name = f"bundled {path.parent.name}"
        return source
    return None


def tensor_shapes(config: BlockConfig) -> dict[str, list[int]]:
    """The published layout."""
    decoder = config.decoder
    hidden, inner, head = decoder.hidden_size, decoder.intermediate_size, decoder.head_dim
    layer = {
        "input_layernorm": [hidden],
        "self_attn.q_proj": [decoder.heads * head, hidden],
        "self_attn.k_proj": [decoder.kv_heads * head, hidden],
        "self_attn.v_proj": [decoder.kv_heads * head, hidden],
        "self_attn.q_norm": [head],
        "self_attn.k_norm": [head],
        "self_attn.o_proj": [hidden, decoder.heads * head],
        "post_attention_layernorm": [hidden],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    shapes = {"fc": [hidden, len(config.taps) * hidden], "hidden_norm": [hidden], "norm": [hidden]}
    shapes |= {f"layers.{index}.{name}": shape for index in range(decoder.layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}
