"""Settles what a run trains and where its target runs, from the options, the machine and what the run has recorded."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.models.source import ModelSource
from foredraft.ops.protocol import Backend
from foredraft.params import Quantization, check_quantize
from foredraft.runtime.devices import DeviceConfig, choose_hardware
from foredraft.runtime.footprint import Planned
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.files import recorded_settings
from foredraft.train.recipes.base import Recipe
from foredraft.train.recipes.dflash import BlockRecipe
from foredraft.train.recipes.flexdraft import FlexRecipe
from foredraft.train.settings import GENERATION_SHARE, LearningSettings, TrainSettings
from foredraft.train.sizing import Sizer
from foredraft.train.trainer.distributed import Processes

_RECIPES: dict[str, Callable[[LearningSettings, Path, ModelSource, Tokenizer], Recipe]] = {
    "dflash": BlockRecipe,
    "d2sd": BlockRecipe,
    "flexdraft": FlexRecipe,
}
_CHOSEN = "layers", "block_size", "papers_layout", "batch"


class Setup(NamedTuple):
    learning: LearningSettings
    recipe: Recipe
    target: Planned
    """The target, with the back end on which its states are recomputed and the drafter is measured."""
    blocks: float
    """About how many blocks there is time to train on."""


def set_up(
    settings: TrainSettings, source: ModelSource, tokenizer: Tokenizer, processes: Processes, prompts: int
) -> Setup:
    """`prompts` is how many the files hold, or 0 if the model writes its own. All processes reach the same result."""
    generation, flops, gpu_bytes = settings.generation, processes.flops(), processes.gpu_bytes()
    asked, backend = check_quantize(generation.quantize), _backend(processes, on_gpu=gpu_bytes is not None)
    precisions: list[Quantization | None] = [asked] if asked or source.quantized else [None, "int8", "int4"]

    def recipe(learning: LearningSettings) -> Recipe:
        return _RECIPES[learning.method](learning, settings.out, source, tokenizer)

    sizer = Sizer(
        target=source.config,
        size_of=recipe,
        seconds=(1 - GENERATION_SHARE) * settings.seconds,
        most_blocks=prompts * generation.max_tokens * settings.epochs or math.inf,
        processes=processes.size,
        flops=flops,
        gpu_bytes=gpu_bytes,
        target_bytes={each: source.weight_bytes(backend, each) for each in precisions if backend.accelerated},
    )
    learning, is_begun = _as_begun(settings)
    choice = sizer.choose(learning, keeps_shape=is_begun or bool(learning.init))
    if backend.accelerated and not choice.on_gpu:
        processes.display.note(f"{source.name} does not fit the GPU beside its drafter, so it runs on the CPU.")
        backend = _backend(processes, on_gpu=False)
    # LongRoPE has other frequencies beyond the default context, and a drafter must learn those that it will meet.
    context = min(generation.max_context, source.config.context_limit(None))
    target = Planned(source, backend, asked or choice.quantize, context)
    return Setup(choice.learning, recipe(choice.learning), target, choice.blocks)


def _as_begun(settings: TrainSettings) -> tuple[LearningSettings, bool]:
    """Fills in the defaults that a resumed run was begun with, which may be None. Also returns whether it is one.

    A new block drafter is calibrated by default.
    """
    learning, begun = settings.learning, recorded_settings(settings.run_record)
    kept: dict[str, Any] = {name: begun.get(name) for name in _CHOSEN if begun and getattr(learning, name) is None}
    if not (learning.calibration or learning.init or learning.method == "flexdraft"):
        kept["calibration"] = begun.get("calibration") if begun else "previous"
    # Another method, or another start, is refused by its name when the run is opened.
    is_same = not begun or (begun.get("method"), begun.get("init")) == (learning.method, learning.init)
    return replace(learning, **kept) if is_same else learning, bool(begun)


def _backend(processes: Processes, *, on_gpu: bool) -> Backend:
    """Every pass has a new shape, so no graphs are captured. A GPU that the kernels do not support gives the CPU's."""
    device = "auto" if on_gpu else "cpu"
    config = DeviceConfig(device=device, threads=processes.threads, cuda_graphs=False, row_invariant=False)
    return choose_hardware(config, check_room=lambda hardware: None).target
