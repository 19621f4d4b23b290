"""The recipe for `dflash` and `d2sd`.

Both train a block drafter. `d2sd` then trains a copy of it to continue blocks whose first tokens are already known.

The second drafter starts as a copy of the first, or with `--init` as that drafter's second, unless it lacks the first's
previous-token head. It is shown j true tokens with probability proportional to 0.7 ** j.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from foredraft.checkpoints.fields import Json
from foredraft.checkpoints.files import SECOND
from foredraft.drafters.block.dflash.checkpoint import BlockSource
from foredraft.drafters.block.dflash.config import parse_block_config
from foredraft.drafters.block.dflash.kind import make_drafter
from foredraft.drafters.block.dflash.layouts import ARCHITECTURE
from foredraft.drafters.block.dflash.tensors import tensor_shapes
from foredraft.drafters.block.dflash.weights import load_block_model
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles, ModelSource
from foredraft.models.spec import MLP, MLPBesideMoE, ModelSpec, MoE
from foredraft.ops.protocol import Backend
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.corpus import Entry
from foredraft.train.recipes.base import TUNING_RATE, Stage, learning_rate, open_init, read_samples
from foredraft.train.recipes.dflash_student import BlockStudent
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.replay import pages_needed, papers_form, replay, total
from foredraft.train.settings import LearningSettings

_LAYERS, _BLOCK_SIZE = 2, 6
_SECOND_SHARE = 0.12
# The second drafter sees j known tokens with probability proportional to 0.7^j. A weak first draft fails early, so
# short prefixes matter most.
_PREFIX_BASE = 0.7
_RATE = 1.2e-3
_ROPE_THETA = 1e5
_FEWEST_HEADS = 12
_PAPERS_TAPS = 5


class BlockRecipe:
    def __init__(self, learning: LearningSettings, out: Path, target: ModelSource, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._init = None if learning.init is None else _open_init(learning.init, target, tokenizer)
        config = target.config
        self._json = dict(self._init.files.json if self._init else _new_config(config, learning))
        self._json["block_size"] = learning.block_size or (self._init.config.block_size if self._init else _BLOCK_SIZE)
        self._json["dflash_config"] = {
            k: v for k, v in self._json.get("dflash_config", {}).items() if k != "block_size"
        }
        if learning.calibration == "previous":
            # The head runs once for each position of a draft, so the paper's wide MLP is no size for it.
            width = _narrow_mlp_size(config) if learning.papers_layout else self._json["intermediate_size"]
            self._json["dflash_config"].setdefault("calibration_size", min(width, self._json["intermediate_size"]))
        elif learning.calibration == "none":
            self._json["dflash_config"].pop("calibration_size", None)
        block = parse_block_config(self._json)
        self.block_size, self.frozen_layers = block.block_size, 0
        self.layers = sorted({*block.aux_hidden_layers, len(config.layers) - 1})
        self.parameters = sum(map(math.prod, tensor_shapes(block).values()))

        rate = learning_rate(learning, _RATE, config)
        self.stages = [Stage("dflash", out, 1, rate)]
        if learning.method == "d2sd":
            second = Stage("d2sd", out / SECOND, _SECOND_SHARE, rate * (1 if self._init else TUNING_RATE))
            self.stages = [replace(self.stages[0], share=1 - second.share), second]

    def student(self, stage: Stage, teacher: Teacher, entries: Sequence[Entry]) -> BlockStudent:
        first = stage is self.stages[0]
        start = self._init if first else self._start_of_second()
        if start:
            mask_token = start.config.mask_token
        else:  # The mask's embedding must differ from those of real text, so prefer a special token that is unused.
            rare = teacher.unseen.tolist() or teacher.by_frequency[-1:].tolist()
            special = (token for token in rare if token < self._tokenizer.size and not self._tokenizer.is_text(token))
            mask_token = max(special, default=rare[-1])
        self._json["dflash_config"]["mask_token_id"] = mask_token
        tensors = start.tensors() if start else None
        return BlockStudent(parse_block_config(self._json), teacher, entries, tensors, 0 if first else _PREFIX_BASE)

    def _start_of_second(self) -> BlockSource:
        """The second drafter of `--init`, unless it lacks the calibration that the first has just learnt."""
        first, second = _open(self.stages[0].folder), self._init and self._init.second()
        return second if second and second.config.calibration_size >= first.config.calibration_size else first

    def config(self, student: BlockStudent) -> Json:
        marks = {"training_mode": "vp_drafter", "prefix_weight_base": student.prefix_base}
        dflash = {key: value for key, value in self._json["dflash_config"].items() if key not in marks}
        return self._json | {"dflash_config": dflash | marks if student.prefix_base else dflash}

    def measure(
        self, stage: Stage, teacher: Teacher, folder: Path, entries: Sequence[Entry], backend: Backend
    ) -> float:
        """Measures as the papers do: one chain over the whole block, and for `d2sd` four branches as well."""
        sources = [_open(each) for each in ([folder] if stage is self.stages[0] else [self.stages[0].folder, folder])]
        config, pages = sources[0].config, pages_needed(max(entry.length for entry in entries))
        models = [load_block_model(source, teacher.source, None, backend, pages, quantize="int8") for source in sources]
        method = papers_form(stage.method, config.block_size)
        drafter = make_drafter(method, teacher.source.config.vocab_size, models)
        return total(
            replay(drafter, method, read_samples(entries, teacher, config.aux_hidden_layers), backend, pages)
        ).tokens_per_step


def _new_config(target: ModelSpec, learning: LearningSettings) -> Json:
    """Returns the config.json of a new drafter, without its block size and with a placeholder for its mask token.

    The paper's layers have the shape of the target's, and its taps are evenly spaced. A smaller budget does better with
    many heads that each have their own keys and values, since a mask token sees the text only through attention. The
    hidden states of an early target layer say which token is where, and those of the late layers say what the target
    expects next.
    """
    last, attention, layers = len(target.layers) - 1, target.attentions[0], learning.layers or _LAYERS
    if learning.papers_layout:
        heads, kv_heads, mlp_size = attention.heads, attention.kv_heads, _active_mlp_size(target.layers[last].ffn)
        taps = [round(1 + index * (last - 3) / (_PAPERS_TAPS - 1)) for index in range(_PAPERS_TAPS)]
    else:
        heads = kv_heads = max(_FEWEST_HEADS, attention.heads)
        mlp_size, taps = _narrow_mlp_size(target), [1, last // 2, last * 4 // 5, last]
    aux_hidden_layers = sorted({min(max(tap, 0), last) for tap in taps})
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",
        "num_target_layers": len(target.layers),
        "dflash_config": {"mask_token_id": 0, "target_layer_ids": aux_hidden_layers},
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": learning.mlp_size or mlp_size,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": attention.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": _ROPE_THETA,
        "rope_scaling": None,
        "attention_bias": False,
        "layer_types": ["full_attention"] * layers,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_position_embeddings": target.max_positions,
        "tie_word_embeddings": False,
    }


def _narrow_mlp_size(target: ModelSpec) -> int:
    """Returns 4/3 of the hidden size, rounded up to a multiple of 64."""
    return -(-target.hidden_size // 48) * 64


def _active_mlp_size(ffn: MLP | MoE | MLPBesideMoE) -> int:
    """Returns the width that one token passes through, summed over its experts."""
    if isinstance(ffn, MLPBesideMoE):
        return ffn.mlp.intermediate_size + _active_mlp_size(ffn.moe)
    if isinstance(ffn, MoE):
        return ffn.top_k * ffn.expert.intermediate_size + (ffn.shared.intermediate_size if ffn.shared else 0)
    return ffn.intermediate_size


def _open(folder: Path) -> BlockSource:
    return BlockSource(ModelFiles(folder))


def _open_init(name: str, target: ModelSource, tokenizer: Tokenizer) -> BlockSource:
    source = open_init(BlockSource, name, target, tokenizer)
    if second := source.second():
        second.check_shape(target, tokenizer.digest)
    for each in filter(None, (source, second)):
        if each.untrainable:
            raise ForedraftError(f"{each.name} has {each.untrainable}, which training cannot keep; leave --init out.")
        if own := {"embed_tokens.weight", "lm_head.weight"} & each.weights().names():
            raise ForedraftError(f"{each.name} has its own {min(own)}, which training cannot keep; leave --init out.")
    return source
