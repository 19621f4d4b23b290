"""The recipe for `flexdraft`, which trains the projectors, mask embeddings and calibration together in one stage.

It learns faster than `dflash` at first, but with more compute `dflash` catches up.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import FLEX_SECTION
from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.block.flexdraft.config import parse_flex_config
from foredraft.drafters.block.flexdraft.tensors import tensor_shapes
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.spec import Attention, ModelSpec
from foredraft.ops.protocol import Backend
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Entry
from foredraft.train.recipes.base import Stage, learning_rate, open_init, read_samples
from foredraft.train.recipes.flexdraft_replay import replaying_drafter
from foredraft.train.recipes.flexdraft_student import FlexStudent
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.replay import pages_needed, papers_form, replay, total
from foredraft.train.settings import LearningSettings

_LAYERS, _BLOCK_SIZE, _RANK = 4, 6, 512
_RATE = 1.5e-3


class FlexRecipe:
    def __init__(self, learning: LearningSettings, out: Path, target: ModelSource, tokenizer: Tokenizer) -> None:
        self._init = None if learning.init is None else _open_init(learning, target, tokenizer)
        self._json = dict(self._init.files.json if self._init else _new_config(target.config, learning))
        if learning.calibration or not self._init:
            from_previous = {"anchor_bias_from_previous": learning.calibration != "bonus"}
            self._json[FLEX_SECTION] = {
                **self._json.get(FLEX_SECTION, self._json.get("dflash_config", {})),
                **from_previous,
            }
        self._config = parse_flex_config(self._json)
        self.block_size, self.frozen_layers = self._config.block_size, self._config.layers
        self._input_layers = self._config.input_layers(target.config)
        self.layers = sorted({self._config.first_layer - 1, *self._input_layers, len(target.config.layers) - 1})
        self.parameters = sum(map(math.prod, tensor_shapes(self._config, target.config).values()))
        self.stages = [Stage("flexdraft", out, 1, learning_rate(learning, _RATE, target.config))]

    def student(self, stage: Stage, teacher: Teacher, entries: Sequence[Entry]) -> FlexStudent:
        start = self._init.tensors(teacher.source.config) if self._init else None
        return FlexStudent(self._config, teacher, entries, start)

    def config(self, student: FlexStudent) -> Json:
        return self._json

    def measure(
        self, stage: Stage, teacher: Teacher, folder: Path, entries: Sequence[Entry], backend: Backend
    ) -> float:
        """Measures as the paper does, with one chain over the whole branch."""
        pages = pages_needed(max(entry.length for entry in entries))
        method = papers_form(stage.method, self._config.block_size)
        drafter = replaying_drafter(FlexSource(ModelFiles(folder)), teacher.source, method, backend, pages)
        return total(
            replay(drafter, method, read_samples(entries, teacher, self._input_layers), backend, pages)
        ).tokens_per_step


def _new_config(target: ModelSpec, learning: LearningSettings) -> Json:
    """Returns the config.json of a new drafter."""
    layers = _tuned_layers(target, learning.layers)
    rank = _RANK if learning.mlp_size is None else learning.mlp_size
    return {
        "architectures": ["FlexDraftBiasModel"],
        "num_hidden_layers": layers,
        "num_target_layers": len(target.layers),
        "hidden_size": target.hidden_size,
        "block_size": learning.block_size or _BLOCK_SIZE,
        FLEX_SECTION: {
            "target_layer_ids": list(range(len(target.layers) - layers, len(target.layers))),
            "enable_anchor_bias_logits": rank > 0,
            "anchor_bias_rank": rank,
            "anchor_bias_through_head": True,
            "mask_per_slot": True,
        },
    }


def _tuned_layers(target: ModelSpec, requested: int | None) -> int:
    """Returns how many of the last layers the masks go through. By default they reach one that has attention.

    Training has no hidden states from before the first layer, so no tuned layer may read that layer's cache.
    """
    depth = len(target.layers)
    most = depth - 1 - max(index for index in range(depth) if not target.cache_layer(index))
    last_attention = max(index for index, layer in enumerate(target.layers) if isinstance(layer.mixer, Attention))
    layers = requested or min(max(_LAYERS, depth - last_attention), most)
    if not 0 < layers <= most:
        limit = f"the model's {depth}" if most == depth - 1 else most + 1
        raise ForedraftError(
            f"--layers must be below {limit}, since no layer that reads the first one's cache can be tuned."
        )
    return layers


def _open_init(learning: LearningSettings, target: ModelSource, tokenizer: Tokenizer) -> FlexSource:
    source = open_init(FlexSource, str(learning.init), target, tokenizer)
    config = source.config
    if (config.rank and not config.through_head) or 0 in config.cache_layers(target.config):
        raise ForedraftError(f"{source.name} has a form that training cannot keep; leave --init out.")
    if learning.block_size not in (None, config.block_size):
        raise ForedraftError("A FlexDraft drafter keeps the block size of its --init; drop --block-size.")
    return source
