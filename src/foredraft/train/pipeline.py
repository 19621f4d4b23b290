"""`foredraft train` from start to end: generate the training data, then train and export each stage's drafter.

Every finished part stays on disk, so running the same command again does only the rest.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from foredraft.checkpoints.fields import Json, section
from foredraft.checkpoints.files import CALIBRATION_WEIGHTS, CONFIG, WEIGHTS
from foredraft.checkpoints.safetensors import read_header
from foredraft.data.files import PARTIAL, locked, write_bytes
from foredraft.data.prompts import read_examples
from foredraft.drafters.loading.identity import identify
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.reference.ops import Pointwise
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.batches import Batches
from foredraft.train.data.build_corpus import CorpusBuilder
from foredraft.train.data.corpus import Corpus, Entry
from foredraft.train.data.examples import Examples
from foredraft.train.data.own_prompts import TIME_SHARE, own_prompts
from foredraft.train.data.states import StoredStates
from foredraft.train.export import write_checkpoint
from foredraft.train.files import FORMAT, agree, check_format
from foredraft.train.recipes.base import Recipe, Stage
from foredraft.train.recipes.dflash import BlockRecipe
from foredraft.train.recipes.flexdraft import FlexRecipe
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.replay import affordable
from foredraft.train.settings import WORK, LearningSettings, TrainSettings
from foredraft.train.trainer.curves import plot_curves
from foredraft.train.trainer.distributed import Display, Processes
from foredraft.train.trainer.loop import History, Plan, fit
from foredraft.train.verdict import time_warning

CURVES, HISTORY = "curves.png", "history.json"
_RUN = "run.json"
_GENERATION_SHARE = 0.25  # Generating replies may take at most this share of --time.
# Disk for each drafter weight: the checkpoints, and the optimiser's state twice over while its file is replaced.
_STATE_BYTES = 40
_FUSING_SECONDS = 600  # A shorter run would not win back the time that torch.compile takes.
_RECIPES: dict[str, Callable[[LearningSettings, Path, ModelSource, Tokenizer], Recipe]] = {
    "dflash": BlockRecipe,
    "d2sd": BlockRecipe,
    "flexdraft": FlexRecipe,
}


def train(settings: TrainSettings, display: Display) -> dict[str, History] | None:
    """Runs or resumes training. The main process returns each stage's history by method, and the others None."""
    out, work, data = settings.out, settings.out / WORK, settings.data_folder
    _check_own(out, work, data)
    settings = replace(settings, learning=_with_calibration(settings.learning, work / _RUN))
    records = [record for path in settings.prompts for record in read_examples(path)]
    target = ModelSource(settings.model)
    tokenizer = Tokenizer(target.vocabulary, target.name)
    recipe = _RECIPES[settings.learning.method](settings.learning, out, target, tokenizer)
    processes = Processes(settings.device, settings.threads, display)
    is_new = not (settings.learning.init or all((stage.folder / CONFIG).exists() for stage in recipe.stages))
    if is_new and (warning := time_warning(settings.seconds, recipe.parameters, processes.flops())):
        processes.display.note(warning)
    if not settings.prompts:
        records = [(conversation, None) for conversation in own_prompts(settings, processes)]
        settings = replace(settings, seconds=(1 - TIME_SHARE) * settings.seconds)
    examples = Examples(records, own_replies=not settings.generation.regenerate)
    builder = CorpusBuilder(settings, data, target, tokenizer, examples)

    generating, layers = not builder.complete, builder.layers(recipe.layers)
    reserve = _STATE_BYTES * recipe.parameters
    data_bytes = min(builder.most_bytes(layers), limit := builder.disk_limit(reserve)) if generating else 0
    own = sum(example.reply is not None for example in examples.items)
    processes.display.note(
        f"{len(examples.items)} prompts, {own} with replies of their own; a drafter of {recipe.parameters / 1e6:.1f}M "
        f"weights, on {processes.size} x {processes.device.type}. "
        f"Disk needed: at most {(data_bytes + reserve) / 1e9:.2f} GB."
    )
    identity = identify(target, tokenizer.digest)

    def open_run() -> dict[str, Any]:
        builder.open(identity, layers)
        begun = asdict(settings.learning) | {"prompts": examples.digest, "the model's weights": identity.weights}
        return agree(work / _RUN, begun, "choose another --out, or go back to that", answers=generating)

    with ExitStack() as locks:
        if processes.is_main:
            for folder in (work, data) if generating else (work,):
                locks.enter_context(locked(folder))
            open_run()
        processes.barrier()
        run = open_run()
        if generating:
            builder.fill(processes, layers, _GENERATION_SHARE * settings.seconds, limit)
        corpus = Corpus(data)
        entries, held_out = corpus.split()
        if not entries:
            raise ForedraftError("There are no replies to train on; give more --prompts, --time or --disk.")
        held_out = affordable(held_out, recipe.parameters)
        seconds = max(settings.seconds - run["answers"] * corpus.seconds / processes.size, settings.seconds / 2)

        if stages := [stage for stage in recipe.stages if not (stage.folder / CONFIG).exists()]:
            dtype = processes.product_dtype()
            pointwise = Pointwise(dtype, fused=seconds >= _FUSING_SECONDS and _can_compile(processes.device))
            try:
                states = StoredStates(layers, processes.device)
                teacher = Teacher(target, identity, states, entries, processes.device, pointwise)
                for stage in stages:
                    _train_stage(stage, seconds, recipe, teacher, entries, held_out, settings, processes)
            except torch.cuda.OutOfMemoryError:
                raise ForedraftError(
                    f"{processes.device} ran out of memory; lower --batch with a new --out, where --data {data} keeps "
                    "the replies, or use --device cpu."
                ) from None
        if not processes.is_main:
            return None
        for stage in recipe.stages:
            _check_whole(stage.folder)
        histories = {stage.method: _history(stage.folder) for stage in recipe.stages}
        write_bytes(out / CURVES, plot_curves(target.name, histories))
        return histories


def _check_own(out: Path, work: Path, data: Path) -> None:
    """Until a run has recorded its settings, its folder can hold nothing but its data."""
    found = [path for folder in (out, work) if folder.is_dir() for path in folder.iterdir()]
    if work / _RUN not in found and any(path not in (work, data) and not path.match(PARTIAL) for path in found):
        raise ForedraftError(f"{out} is not empty, and holds no run to resume; choose a new folder for --out.")


def _with_calibration(learning: LearningSettings, run: Path) -> LearningSettings:
    """A new block drafter is calibrated by default. A resumed run keeps what it was begun with, which may be None."""
    if learning.calibration or learning.init or learning.method == "flexdraft":
        return learning
    begun = section(check_format(run), "settings").get("calibration") if run.exists() else "previous"
    return replace(learning, calibration=begun)


def _train_stage(
    stage: Stage,
    seconds: float,
    recipe: Recipe,
    teacher: Teacher,
    entries: Sequence[Entry],
    held_out: Sequence[Entry],
    settings: TrainSettings,
    processes: Processes,
) -> None:
    """Trains one drafter for its share of the `seconds`, and writes its checkpoint and history to its folder."""
    learning, work = settings.learning, settings.out / WORK
    torch.manual_seed(learning.seed)
    student = recipe.student(stage, teacher, entries)
    batches = Batches(entries, learning.batch, f"{learning.seed} {stage.method}")
    plan = Plan(
        title=f"Training {stage.method}",
        seconds=stage.share * seconds,
        epochs=stage.share * settings.epochs,
        rate=stage.rate,
        block_size=student.config.block_size,
        seed=learning.seed,
        state=work / f"{stage.method}.safetensors",
    )

    def write(folder: Path, training: Json) -> None:
        write_checkpoint(
            folder,
            recipe.config(student),
            student.tensors(),
            target=teacher.identity,
            draft_vocab=teacher.draft_vocab,
            training=training,
            bits=learning.bits,
        )

    def measure() -> float:
        write(work / "trial", {})
        return recipe.measure(stage, teacher, work / "trial", held_out)

    history = fit(student, batches, teacher, measure, plan, processes)
    if processes.is_main:
        training = {
            "foredraft": version("foredraft"),
            **asdict(settings.generation),
            **asdict(learning),
            "learning_rate": stage.rate,
            "prompts": [path.name for path in settings.prompts],
            "replies": len(entries),
            "reply_tokens": sum(entry.reply_length for entry in entries),
            "held_out": len(held_out),
            "processes": processes.size,
            "device": processes.device.type,
            "steps": history.steps,
            "blocks": history.anchors,
            "seconds": round(history.seconds),
            "tokens_per_step": round(history.tokens_per_step[-1].value, 3),
        }
        write_bytes(stage.folder / HISTORY, json.dumps({"format": FORMAT, **asdict(history)}).encode() + b"\n")
        write(stage.folder, training)
        plan.state.unlink(missing_ok=True)
        shutil.rmtree(work / "trial")
    processes.barrier()


def _check_whole(folder: Path) -> None:
    for path in filter(Path.exists, (folder / WEIGHTS, folder / CALIBRATION_WEIGHTS)):
        try:
            read_header(path)
        except ForedraftError:
            raise ForedraftError(f"{path} is damaged; delete {folder / CONFIG} to train this drafter again.") from None


def _history(folder: Path) -> History:
    """Reads the history that a finished stage stored beside its checkpoint."""
    try:
        return TypeAdapter(History).validate_python(check_format(folder / HISTORY))
    except (TypeError, ValueError):
        raise ForedraftError(f"{folder / HISTORY} is damaged, so there are no curves; the drafter is whole.") from None


def _can_compile(device: torch.device) -> bool:
    """Returns True if `torch.compile` works on this device."""
    try:
        torch.compile(torch.neg)(torch.ones(2, device=device))
    except Exception:  # A missing C++ compiler or Triton raises many different types.
        return False
    return True
