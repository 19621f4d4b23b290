"""`foredraft train` from start to end: generate the training data, then train and export each stage's drafter.

Every finished part stays on disk, so running the same command again does only the rest.
"""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from foredraft.checkpoints.fields import Json, section
from foredraft.checkpoints.files import CALIBRATION_WEIGHTS, CONFIG, WEIGHTS, read_json
from foredraft.checkpoints.safetensors import read_header
from foredraft.data.files import PARTIAL, locked, write_bytes
from foredraft.data.prompts import read_examples
from foredraft.drafters.loading.identity import OWN_SECTION, identify
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelSource
from foredraft.ops.reference.ops import Pointwise
from foredraft.runtime.footprint import Planned
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.batches import Batches
from foredraft.train.data.build_corpus import CorpusBuilder, Quota
from foredraft.train.data.corpus import Corpus, Entry
from foredraft.train.data.examples import Examples
from foredraft.train.data.own_prompts import TIME_SHARE, own_prompts
from foredraft.train.data.recompute import RecomputedStates
from foredraft.train.data.states import PartlyStoredStates, StoredStates, TargetStates
from foredraft.train.export import write_checkpoint
from foredraft.train.files import FORMAT, agree, check_format
from foredraft.train.planning import set_up
from foredraft.train.recipes.base import Recipe, Stage
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.replay import affordable
from foredraft.train.settings import GENERATION_SHARE, WORK, TrainSettings
from foredraft.train.trainer.curves import plot_curves
from foredraft.train.trainer.distributed import Display, Processes
from foredraft.train.trainer.loop import History, Plan, fit
from foredraft.train.verdict import time_warning

CURVES, HISTORY = "curves.png", "history.json"
_TOKENS_PER_BLOCK = 2  # More reply tokens than this for each block that there is time to train on would go unused.
# Disk for each drafter weight: the checkpoints, and the optimiser's state twice over while its file is replaced.
_STATE_BYTES = 40
_FUSING_SECONDS = 600  # A shorter run would not win back the time that torch.compile takes.


@dataclass(frozen=True)
class Trained:
    histories: dict[str, History]
    """Each stage's history, by its method."""
    held_out: dict[str, int]
    """The number of replies on which each stage was measured."""
    quantize: str | None
    """The precision in which the target ran."""


def train(settings: TrainSettings, display: Display) -> Trained | None:
    """Runs or resumes training. Only the main process returns the outcome."""
    out, work, data = settings.out, settings.out / WORK, settings.data_folder
    _check_own(settings)
    records = [record for path in settings.prompts for record in read_examples(path)]
    source = ModelSource(settings.model)
    tokenizer = Tokenizer(source.vocabulary, source.name)
    processes = Processes(settings.device, settings.threads, display)
    learning, recipe, target, blocks = set_up(settings, source, tokenizer, processes, len(records))
    settings = replace(settings, learning=learning)
    is_new = not (learning.init or all((stage.folder / CONFIG).exists() for stage in recipe.stages))
    if is_new and (warning := time_warning(settings.seconds, blocks)):
        processes.display.note(warning)
    if not settings.prompts:
        records = [(conversation, None) for conversation in own_prompts(settings, target, processes)]
        settings = replace(settings, seconds=(1 - TIME_SHARE) * settings.seconds)
    examples = Examples(records, own_replies=not settings.generation.regenerate)
    builder = CorpusBuilder(settings, target, tokenizer, examples, recipe.layers)

    generating, reserve = not builder.complete, _STATE_BYTES * recipe.parameters
    data_bytes = min(builder.most_bytes(), limit := builder.disk_limit(reserve)) if generating else 0
    own = sum(example.reply is not None for example in examples.items)
    processes.display.note(
        f"{len(examples.items)} prompts, {own} with replies of their own; a drafter of {recipe.parameters / 1e6:.1f}M "
        f"weights with blocks of {recipe.block_size}, {learning.batch} in a step, on {processes.size} x "
        f"{processes.device.type}{f', with the model in {target.quantize}' if target.quantize else ''}. "
        f"Disk needed: at most {(data_bytes + reserve) / 1e9:.2f} GB."
    )
    identity = identify(source, tokenizer.digest)

    def open_run() -> dict[str, Any]:
        builder.open(identity)
        begun = asdict(learning) | {"prompts": examples.digest, "the model's weights": identity.weights}
        return agree(settings.run_record, begun, "choose another --out, or go back to that", answers=generating)

    with ExitStack() as locks:
        if processes.is_main:
            for folder in (work, data) if generating else (work,):
                locks.enter_context(locked(folder))
            open_run()
        processes.barrier()
        run = open_run()
        if generating:
            quota = Quota(
                seconds=GENERATION_SHARE * settings.seconds,
                nbytes=limit,
                reply_tokens=_TOKENS_PER_BLOCK * blocks / min(1, settings.epochs),
                stored_reply_tokens=blocks / settings.epochs,
            )
            builder.fill(processes, quota)
        corpus = Corpus(data)
        entries, held_out = corpus.split()
        if not entries:
            raise ForedraftError("There are no replies to train on; give more --prompts, --time or --disk.")
        held_out = held_out if target.backend.accelerated else affordable(held_out, recipe.parameters)
        seconds = max(settings.seconds - run["answers"] * corpus.seconds / processes.size, settings.seconds / 2)

        if stages := [stage for stage in recipe.stages if not (stage.folder / CONFIG).exists()]:
            dtype = processes.product_dtype()
            pointwise = Pointwise(dtype, fused=seconds >= _FUSING_SECONDS and _can_compile(processes.device))
            with _reporting_memory_errors(processes.device, data):
                states = _target_states(target, builder.stored_layers, recipe.layers, corpus.entries, processes)
                teacher = Teacher(source, identity, states, entries, processes.device, pointwise)
                for stage in stages:
                    _train_stage(stage, seconds, recipe, target, teacher, entries, held_out, settings, processes)
        if not processes.is_main:
            return None
        for stage in recipe.stages:
            _check_whole(stage.folder)
        histories = {stage.method: _history(stage.folder) for stage in recipe.stages}
        write_bytes(out / CURVES, plot_curves(source.name, histories))
        return Trained(histories, {stage.method: _held_out(stage.folder) for stage in recipe.stages}, target.quantize)


def _check_own(settings: TrainSettings) -> None:
    """Until a run has recorded its settings, its folder can hold nothing but its data."""
    out, work = settings.out, settings.out / WORK
    found = [path for folder in (out, work) if folder.is_dir() for path in folder.iterdir()]
    foreign = (path not in (work, settings.data_folder) and not path.match(PARTIAL) for path in found)
    if settings.run_record not in found and any(foreign):
        raise ForedraftError(f"{out} is not empty, and holds no run to resume; choose a new folder for --out.")


@contextmanager
def _reporting_memory_errors(device: torch.device, data: Path) -> Iterator[None]:
    """The engine's own report of a full GPU is replaced too, since its remedies are not options of this command."""
    try:
        yield
    except (torch.cuda.OutOfMemoryError, ForedraftError) as error:
        if not any(isinstance(each, torch.cuda.OutOfMemoryError) for each in (error, error.__context__)):
            raise
        raise ForedraftError(
            f"{device} ran out of memory; lower --batch or --layers with a new --out, where --data {data} keeps the "
            "replies, or use --device cpu."
        ) from None


def _target_states(
    target: Planned, stored_layers: list[int], needed: list[int], entries: Sequence[Entry], processes: Processes
) -> TargetStates:
    """Reads whichever hidden states the corpus has, and loads the target only if some are missing."""
    stored = StoredStates(stored_layers, processes.device)
    missing = [entry for entry in entries if not (stored_layers and entry.shard.has_states)]
    if not missing:
        return stored
    if not target.backend.accelerated:
        processes.display.note(
            f"{len(missing)} of {len(entries)} replies lack the hidden states that this drafter needs. Computing them "
            "for each batch makes training on a CPU several times slower; more --disk and new --data avoid that."
        )
    longest = max(entry.length for entry in missing)
    if len(missing) == len(entries):
        return RecomputedStates(target, needed, longest, processes.device)
    return PartlyStoredStates(stored, RecomputedStates(target, stored_layers, longest, processes.device))


def _train_stage(
    stage: Stage,
    seconds: float,
    recipe: Recipe,
    target: Planned,
    teacher: Teacher,
    entries: Sequence[Entry],
    held_out: Sequence[Entry],
    settings: TrainSettings,
    processes: Processes,
) -> None:
    """Trains one drafter for its share of the `seconds`, and writes its checkpoint and history to its folder."""
    learning, work = settings.learning, settings.out / WORK
    assert learning.batch, "`set_up` has chosen it."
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
        return recipe.measure(stage, teacher, work / "trial", held_out, target.backend)

    history = fit(student, batches, teacher, measure, plan, processes)
    if processes.is_main:
        training = {
            "foredraft": version("foredraft"),
            **asdict(settings.generation),
            **asdict(learning),
            "quantize": target.quantize,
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


def _held_out(folder: Path) -> int:
    """Reads on how many replies a finished stage was measured."""
    return int(section(section(read_json(folder / CONFIG), OWN_SECTION), "training").get("held_out", 0))


def _can_compile(device: torch.device) -> bool:
    """Returns True if `torch.compile` works on this device."""
    try:
        torch.compile(torch.neg)(torch.ones(2, device=device))
    except Exception:  # A missing C++ compiler or Triton raises many different types.
        return False
    return True
