"""`foredraft train`: its arguments and its progress."""

import shlex
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn, TimeRemainingColumn

from foredraft.cli import options
from foredraft.cli.terminal import exit_on_ctrl_c, notify
from foredraft.data.printable import printable
from foredraft.errors import ForedraftError, needing_extra
from foredraft.train.settings import (
    TRAINABLE,
    WORK,
    GenerationSettings,
    LearningSettings,
    TrainSettings,
    parse_duration,
)

_LINE_SECONDS = 30  # between lines of progress, where there is no terminal for a bar

_data, _drafter, _budget = options.panel("Data"), options.panel("Drafter"), options.panel("Budget")


def train(
    *,
    model: Annotated[str, typer.Option("--model", "-m", help="The target: a hub name, a folder or a GGUF file.")],
    prompts: Annotated[
        list[Path] | None,
        typer.Option(help="Text, JSON Lines, JSON or CSV. Repeatable. Default: the model writes its own."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The drafter's folder. Rerun the command to resume.")],
    method: Annotated[str, typer.Option(help=f"One of {', '.join(TRAINABLE)}.")] = "dflash",
    budget: Annotated[str, _budget("For answering and training together: 90s, 45m, 2h.", "--time")] = "1h",
    epochs: Annotated[float, _budget("Stop sooner, after this many passes over the data.")] = 6,
    disk: Annotated[float | None, _budget("Most GB of training data. Default: 80% of what is free.")] = None,
    threads: Annotated[int | None, _budget("For each process. Default: its share of the cores.")] = None,
    device: Annotated[str, _budget("auto, which trains on a GPU if there is one, or cpu.")] = "auto",
    data: Annotated[Path | None, _data("A folder for the data, which runs can share. Default: inside --out.")] = None,
    max_tokens: Annotated[int, _data("Most tokens in a reply.")] = 256,
    max_context: Annotated[int, _data("Most tokens in a prompt and its reply. Longer prompts are left out.")] = 1280,
    regenerate: Annotated[bool, _data("Ignore the replies that the files bring.", "--regenerate")] = False,
    quantize: Annotated[str | None, _data("Run the target in int8 or int4. Default: if a GPU needs it.")] = None,
    chat_template_kwargs: Annotated[str | None, _data("The template's variables.", metavar="JSON")] = None,
    init: Annotated[str | None, _drafter("Start from this drafter: a folder, a hub name or 'bundled'.")] = None,
    layers: Annotated[int | None, _drafter("Default: 2, or 4 for flexdraft; on a GPU up to 5, or 10.")] = None,
    mlp_size: Annotated[int | None, _drafter("Default: by the model's width; for flexdraft, 512.")] = None,
    block_size: Annotated[int | None, _drafter("The tokens in a draft, plus 1. Default: 6; on a GPU up to 16.")] = None,
    calibration: Annotated[str | None, _drafter("By the previous token, or none; flexdraft: or by the bonus.")] = None,
    batch: Annotated[int | None, _drafter("Blocks in a process's step. Default: 384, or what fills a GPU.")] = None,
    learning_rate: Annotated[float | None, _drafter("The peak. Default: by the model's width.")] = None,
    bits: Annotated[int, _drafter("16, which other engines read too, or 8.")] = 16,
    seed: Annotated[int, _drafter("For the first weights and the order of the data.")] = 0,
) -> None:
    """Train a drafter for a model, on the model's own answers.

    \b
    foredraft train -m MODEL --out my-drafter --time 2h
    foredraft train -m MODEL --out my-drafter --prompts questions.jsonl
    """
    template: dict[str, Any] = options.template_options(chat_template_kwargs=chat_template_kwargs)
    settings = TrainSettings(
        model=model,
        prompts=prompts or [],
        out=out.expanduser(),
        data=data and data.expanduser(),
        generation=GenerationSettings(
            max_tokens=max_tokens,
            max_context=max_context,
            quantize=quantize,
            chat_template_kwargs=template.get("chat_template_kwargs"),
            regenerate=regenerate,
        ),
        learning=LearningSettings(
            method=method,
            init=init,
            layers=layers,
            mlp_size=mlp_size,
            block_size=block_size,
            calibration=calibration,
            batch=batch,
            learning_rate=learning_rate,
            bits=bits,
            seed=seed,
        ),
        seconds=parse_duration(budget),
        epochs=epochs,
        disk_bytes=None if disk is None else disk * 1e9,
        threads=threads,
        device=device,
    )
    with exit_on_ctrl_c(), needing_extra("train", "Training"):
        from foredraft.train import pipeline

    display = _Display()
    try:
        trained = pipeline.train(settings, display)
    finally:
        display.close()
    if trained:
        for name, history in trained.histories.items():
            print(
                f"{name}: {history.tokens_per_step[-1].value:.2f} tokens per step on {trained.held_out[name]} of the "
                f"held-out replies, after {history.seconds / 60:.1f} minutes of training"
            )
        notify(f"The curves are in {out / pipeline.CURVES}. Only resuming needs {out / WORK}.")
        _report_verdict(settings, trained.quantize)


def _report_verdict(settings: TrainSettings, quantize: str | None) -> None:
    from foredraft.train.verdict import judge

    flags = ["--model", settings.model, "--method", settings.learning.method, "--draft", str(settings.out)]
    notify("Timing auto with and without the new drafter.")
    try:
        verdict = judge(settings, quantize)
    except ForedraftError as error:
        notify(f"The drafter is complete, but could not be timed. {error}")
        print(printable(f"Try it with: {shlex.join(flags)}"))
        return
    print(printable(verdict.describe()))
    if verdict.helps:
        print("It helps" + (", so auto now chooses it for this model." if verdict.registered else "."))
        print(printable(f"Use it with: {shlex.join(flags)}"))
    else:
        print("It does not help, so auto will not choose it. To train it further, use --init with a new --out.")


class _Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True)
        columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bars = Progress(*columns, TextColumn("{task.fields[detail]}"), console=self._console, auto_refresh=False)
        self._tasks: dict[str, TaskID] = {}
        self._shown = 0.0

    def note(self, text: str) -> None:
        notify(text)

    def progress(self, title: str, fraction: float, detail: str) -> None:
        fraction, now = min(1, fraction), time.monotonic()
        if title not in self._tasks:
            self._tasks[title], self._shown = self._bars.add_task(title, total=1, detail=detail), -_LINE_SECONDS
        self._bars.update(self._tasks[title], completed=fraction, detail=detail)
        if now - self._shown >= (0.25 if self._console.is_interactive else _LINE_SECONDS):
            self._shown = now
            if self._console.is_interactive:
                self._bars.start()
                self._bars.refresh()
            else:
                notify(f"{title}: {fraction:.0%}, {detail}")

    def close(self) -> None:
        self._bars.live.stop()
