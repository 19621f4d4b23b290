"""The recipe for `flexdraft`, which trains the projectors, mask embeddings and calibration together in one stage."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import FLEX_SECTION
from foredraft.drafters.block.flexdraft.checkpoint import FlexSource
from foredraft.drafters.block.flexdraft.config import parse_flex_config
from foredraft.drafters.block.flexdraft.drafter import FlexDrafter
from foredraft.drafters.block.flexdraft.runner import FlexRunner
from foredraft.drafters.block.flexdraft.tensors import tensor_shapes
from foredraft.drafters.block.flexdraft.weights import load_flex_model
from foredraft.drafters.grow.sequences import Verified
from foredraft.errors import ForedraftError
from foredraft.methods import Method
from foredraft.models.blocks.attention import load_keys_values
from foredraft.models.decoder import Decoder
from foredraft.models.layers import LayerRunner
from foredraft.models.loaders import CheckpointLoader
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.spec import ModelSpec
from foredraft.models.weights import load_weights
from foredraft.ops.protocol import Backend, Ops, Runner, Value
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Entry
from foredraft.train.recipes.base import Stage, learning_rate, open_init, read_samples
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
        self.block_size = self._config.block_size
        self.layers = [*self._config.aux_hidden_layers, len(target.config.layers) - 1]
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
        method, aux_hidden_layers = papers_form(stage.method, self._config.block_size), self._config.aux_hidden_layers
        drafter = replaying_drafter(FlexSource(ModelFiles(folder)), teacher.source, method, backend, pages)
        return total(
            replay(drafter, method, read_samples(entries, teacher, aux_hidden_layers), backend, pages)
        ).tokens_per_step


def replaying_drafter(
    source: FlexSource, target: ModelSource, method: Method, backend: Backend, pages: int
) -> FlexDrafter:
    """Builds a FlexDraft drafter for `replay`, whose samples must hold the inputs of the tuned layers."""
    return FlexDrafter(_ReplayingRunner(source, target, backend, pages), None, method)


class _ReplayingRunner(FlexRunner):
    """Fills the tuned layers' KV cache from recorded hidden states, since no target runs during a replay."""

    def __init__(self, source: FlexSource, target: ModelSource, backend: Backend, pages: int) -> None:
        spec, first = target.config, source.config.first_layer
        weights = load_weights(spec, target.weights(), backend, quantize=None, layers=range(first, len(spec.layers)))
        decoder = Decoder(replace(spec, layers=spec.layers[first:]), weights, backend, pages)
        model = load_flex_model(source, target, decoder, quantize="int8")
        super().__init__(model, spec.vocab_size)
        loader = CheckpointLoader(spec, target.weights(), backend, quantize=None)

        def writer(index: int) -> Runner:
            layer, keys_values = weights.layers[index], load_keys_values(loader, first + index)

            def write(ops: Ops[Value]) -> list[Value]:
                x = ops.input_embeds(spec.hidden_size)
                LayerRunner(ops).write_kv(layer, index, x, keys_values, layer.attention_norm)
                return []

            return decoder.cache.compile(write)

        self._writers = list(map(writer, range(len(weights.layers))))

    def absorb(self, verified: Verified) -> None:
        rows, width = verified.rows, self.model.config.hidden_size
        assert rows.input_embeds is not None
        for index, write in enumerate(self._writers):
            write(rows._replace(input_embeds=rows.input_embeds[:, index * width : (index + 1) * width]))


def _new_config(target: ModelSpec, learning: LearningSettings) -> Json:
    """Returns the config.json of a new drafter."""
    layers = learning.layers or min(_LAYERS, len(target.layers) - 1)
    if not 0 < layers < len(target.layers):
        raise ForedraftError(
            f"--layers must be below the model's {len(target.layers)}, since the first cannot be tuned."
        )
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


def _open_init(learning: LearningSettings, target: ModelSource, tokenizer: Tokenizer) -> FlexSource:
    source = open_init(FlexSource, str(learning.init), target, tokenizer)
    if (source.config.rank and not source.config.through_head) or not source.config.first_layer:
        raise ForedraftError(f"{source.name} has a form that training cannot keep; leave --init out.")
    if learning.block_size not in (None, source.config.block_size):
        raise ForedraftError("A FlexDraft drafter keeps the block size of its --init; drop --block-size.")
    return source
